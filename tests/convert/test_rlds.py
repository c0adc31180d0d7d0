"""Imports of datasets that TensorFlow Datasets itself wrote."""

import shutil

import numpy as np
import pytest

from offline_replay import DatasetError, DatasetWarning, import_rlds
from offline_replay.cli.main import main
from tests import written_logs

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def tfds():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    def refuse(*path):
        pytest.fail(f"TensorFlow Datasets was about to look in its bucket for {path}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(gcs_utils, "exists", refuse)
        yield tfds


def prepare(tfds, root, name, features, splits, config=None):
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="1.1.0",
        config=config,
        features=features,
        split_datasets={split: list(enumerate(examples)) for split, examples in splits.items()},
        data_dir=str(root),
        disable_shuffling=True,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2),
    )
    return builder.data_dir


def steps(observations, actions, rewards, terminal=True, first=True, last=True, **more):
    end = len(actions) - 1
    return [
        {
            "observation": observations[t],
            "action": actions[t],
            "reward": rewards[t],
            "discount": 1.0,
            "is_first": first and t == 0,
            "is_last": last and t == end,
            "is_terminal": terminal and t == end,
            **more,
        }
        for t in range(end + 1)
    ]


def atari_episode(checkpoint, rewards, terminal=True):
    frames = RNG.integers(0, 256, (len(rewards), 84, 84, 1), np.uint8)
    return {
        "steps": steps(frames, RNG.integers(0, 6, len(rewards)), rewards, terminal),
        "checkpoint_id": checkpoint,
        "episode_id": 0,
        "episode_return": sum(rewards),
    }


ATARI = [
    atari_episode(0, [0, 1, 1, 0]),
    atari_episode(0, [1, 0, -1]),  # the return shows that this last step was played
    atari_episode(0, [0, 0, 1, 0, 0], terminal=False),
    atari_episode(7, [1, 0]),
    atari_episode(7, [0, 1, 0]),
]


def prepare_atari(tfds, root, name, splits):
    from tensorflow_datasets.rl_unplugged import atari_utils

    return prepare(tfds, root, name, atari_utils.features_dict(), splits, "Pong_run_1")


@pytest.fixture(scope="module")
def ordered(tfds, tmp_path_factory):
    splits = {"checkpoint_00": ATARI[:3], "checkpoint_07": ATARI[3:]}
    return prepare_atari(tfds, tmp_path_factory.mktemp("tfds"), "rlu_atari_ordered", splits)


def assert_is_the_atari_data(folder):
    episodes = written_logs.episodes(folder)
    assert [(e.suffix, len(e["action"]), e.end) for e in episodes] == [
        (0, 3, "terminal"),
        (0, 3, "terminal"),
        (0, 4, "cut"),
        (7, 1, "terminal"),
        (7, 2, "terminal"),
    ]
    for episode, source in zip(episodes, ATARI, strict=True):
        kept = source["steps"][: len(episode["action"])]
        np.testing.assert_array_equal(
            episode["observation"], [s["observation"][..., 0] for s in kept]
        )
        assert episode["action"].tolist() == [step["action"] for step in kept]
        assert episode["reward"].tolist() == [step["reward"] for step in kept]
        assert episode["reward"].sum() == source["episode_return"]
    assert written_logs.metadata(folder, 7)["game"] == "Pong"


def test_checkpoint_ids_become_suffixes_and_finished_ones_are_reused(ordered, tmp_path):
    assert main(["import", "rlds", ordered, str(tmp_path), "--splits=checkpoint_07"]) == 0
    report = import_rlds(ordered, tmp_path)
    assert (report.suffixes, report.reused, report.steps) == ((0, 7), (7,), 13)
    assert_is_the_atari_data(report.folder)


def test_checkpoints_that_share_a_split_are_sorted_out(tfds, tmp_path):
    splits = {"train": [ATARI[n] for n in (3, 0, 1, 4, 2)]}
    prepare_atari(tfds, tmp_path / "tfds", "rlu_atari_mixed", splits)
    assert_is_the_atari_data(import_rlds(tmp_path / "tfds", tmp_path / "out").folder)


def test_the_bucket_stays_off_in_a_release_that_has_it_on(ordered, tmp_path, monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)  # `exists` still fails the test
    assert import_rlds(ordered, tmp_path, splits=["checkpoint_07"]).steps == 3


@pytest.mark.parametrize(("damage", "message"), [("cut", "cannot read it"), ("gone", "missing")])
def test_a_damaged_shard_is_reported_and_leaves_no_suffix(ordered, tmp_path, damage, message):
    copy = shutil.copytree(ordered, tmp_path / "copy")
    shard = max(copy.glob("*checkpoint_00.tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:-100]) if damage == "cut" else shard.unlink()
    with pytest.raises(DatasetError, match=message):
        import_rlds(copy, tmp_path / "out")
    assert not list(tmp_path.rglob("*_ckpt*"))


@pytest.fixture(scope="module")
def robot(tfds, tmp_path_factory):
    vector = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    step = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_) | {
        "observation": {"arm": vector, "grip": np.int64},
        "action": vector,
        "reward": np.float32,
        "discount": np.float32,
        "task": np.str_,
    }

    def episode(start, **flags):
        values = np.float32([[t, -t] for t in range(start, start + 3)])
        observations = [{"arm": value, "grip": int(value[0])} for value in values]
        return {"steps": steps(observations, values / 2, [1, 2, 99], task="lift", **flags)}

    train = [episode(0), episode(10, terminal=False)]
    train.append(episode(20, terminal=False, first=False, last=False))
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    splits = {"train": train, "val": [episode(30), episode(40)]}
    return prepare(tfds, tmp_path_factory.mktemp("tfds"), "robot", features, splits)


@pytest.mark.filterwarnings("ignore:.*task is left out")
def test_other_datasets_fill_suffixes_in_order_and_resume(robot, tmp_path):
    options = {"observation_key": "arm", "rows_per_suffix": 5}
    with pytest.raises(DatasetError, match="parts arm, grip"):
        import_rlds(robot, tmp_path)
    with pytest.warns(DatasetWarning, match="2 episodes have a reward in their last step"):
        folder = import_rlds(robot, tmp_path, splits=["train"], **options).folder
    for path in folder.glob("*_ckpt.1.*"):
        path.unlink()
    with pytest.warns(DatasetWarning):
        assert import_rlds(robot, tmp_path, **options).reused == (0,)

    episodes = written_logs.episodes(folder)
    assert [(e.suffix, e.start, e["observation_grip"].tolist(), e.end) for e in episodes] == [
        (0, "start", [0, 1], "terminal"),
        (0, "start", [10, 11], "timeout"),
        (1, "cut", [20, 21, 22], "cut"),
        (2, "start", [30, 31], "terminal"),
        (2, "start", [40, 41], "terminal"),
    ]
    assert episodes[1]["observation"].tolist() == [[10, -10], [11, -11]]
    assert episodes[1]["action"].tolist() == [[5, -5], [5.5, -5.5]]
    assert episodes[1]["reward"].tolist() == [1, 2]


def test_the_last_step_can_be_kept(robot, tmp_path):
    with pytest.warns(DatasetWarning, match="task is left out"):
        report = import_rlds(robot, tmp_path, observation_key="arm", last_step="keep")
    assert written_logs.episodes(report.folder)[0]["reward"].tolist() == [1, 2, 99]


def test_a_folder_with_no_dataset_is_named(tmp_path):
    with pytest.raises(DatasetError, match=r"no dataset_info\.json"):
        import_rlds(tmp_path, tmp_path / "out")
