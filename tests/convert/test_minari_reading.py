"""Imports of datasets that Minari's own collector wrote."""

import json

import gymnasium
import minari
import numpy as np
import pytest

from offline_replay import DatasetError, import_minari
from offline_replay.cli.main import main
from tests import written_logs

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def collect(environment, policies, **options):
    """Also returns each episode's steps, as the environment gave them."""
    environment.reset(seed=0)
    collector = minari.DataCollector(environment, **options)
    played = []
    for policy in policies:
        observation, _ = collector.reset(options={"minari_autoseed": False})
        played.append([])
        ended = False
        while not ended:
            action = policy(len(played[-1]))
            following, reward, terminated, truncated, _ = collector.step(action)
            played[-1].append((observation, action, reward))
            observation, ended = following, terminated or truncated
    collector.create_dataset("tests/played-v0")
    collector.close()
    return played


def cart_pole(**options):
    policies = [lambda t: 1, lambda t: t % 2, lambda t: 0]
    return collect(gymnasium.make("CartPole-v1", max_episode_steps=15), policies, **options)


def assert_same_steps(episodes, played):
    for episode, steps in zip(episodes, played, strict=True):
        for name, values in zip(
            ("observation", "action", "reward"), zip(*steps, strict=True), strict=True
        ):
            np.testing.assert_array_equal(episode[name], values)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_cart_pole_round_trips_step_for_step(tmp_path, data_format):
    played = cart_pole(data_format=data_format)
    assert main(["import", "minari", "tests/played-v0", str(tmp_path / "out")]) == 0
    episodes = written_logs.episodes(tmp_path / "out/replay_logs")
    assert_same_steps(episodes, played)
    assert [episode.end for episode in episodes] == ["terminal", "timeout", "terminal"]
    kept = written_logs.metadata(tmp_path / "out/replay_logs", 0)
    assert (kept["environment"], kept["num_actions"]) == ("CartPole-v1", 2)


def test_an_interrupted_import_goes_on(tmp_path, root):
    played = cart_pole()
    folder = import_minari(root / "tests/played-v0", tmp_path / "out", rows_per_suffix=16).folder
    for path in folder.glob("*_ckpt.2.*"):
        path.unlink()
    report = import_minari(root / "tests/played-v0", tmp_path / "out", rows_per_suffix=16)
    assert (report.suffixes, report.reused, report.episodes) == ((0, 1, 2), (0, 1), 3)
    assert_same_steps(written_logs.episodes(folder), played)


def test_an_atari_dataset_keeps_its_game_and_its_infos(tmp_path):
    import ale_py

    gymnasium.register_envs(ale_py)
    environment = gymnasium.make("ALE/Breakout-v5", obs_type="ram", max_episode_steps=5)
    played = collect(environment, [lambda t: 1], record_infos=True)
    report = import_minari("tests/played-v0", tmp_path / "out")
    (episode,) = written_logs.episodes(report.folder)
    assert_same_steps([episode], played)
    assert episode["info_episode_frame_number"].tolist() == [0, 4, 8, 12, 16]
    assert written_logs.metadata(report.folder, 0)["game"] == "Breakout"


def test_a_tuple_observation_becomes_columns(tmp_path):
    (steps,) = collect(gymnasium.make("Blackjack-v1"), [lambda t: 1])
    report = import_minari("tests/played-v0", tmp_path / "out", observation_key="0")
    (episode,) = written_logs.episodes(report.folder)
    assert episode["observation"].tolist() == [step[0][0] for step in steps]
    assert episode["observation_1"].tolist() == [step[0][1] for step in steps]


def test_a_dataset_that_would_have_to_build_its_environment_is_refused(tmp_path, root):
    cart_pole()
    file = root / "tests/played-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(DatasetError, match="does not give the observation and action spaces"):
        import_minari("tests/played-v0", tmp_path / "out")


def test_a_truncated_or_absent_dataset_is_named(tmp_path, root):
    with pytest.raises(DatasetError, match="tests/played-v0: it is neither"):
        import_minari("tests/played-v0", tmp_path / "out")
    cart_pole()
    file = root / "tests/played-v0/data/main_data.hdf5"
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(DatasetError, match="played-v0/data: it cannot be read"):
        import_minari("tests/played-v0", tmp_path / "out")
