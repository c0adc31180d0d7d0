import json
import shutil

import numpy as np
import pytest
from PIL import Image

from offline_replay import open_dataset, record
from offline_replay.cli.main import main
from offline_replay.training.evaluation import load_trained
from tests.training.runs import arrays, recorded, train_briefly


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Their data is deleted: a checkpoint must be enough."""
    folder = tmp_path_factory.mktemp("runs")
    for game, overlay in (("Breakout", "small"), ("CartPole-v1", "cartpole")):
        data = shutil.copytree(recorded(tmp_path_factory.getbasetemp(), game), folder / "data")
        train_briefly(folder / game, data, f"cql {overlay}")
        shutil.rmtree(data)
    return folder


def test_the_chosen_checkpoints_weights_are_loaded(runs):
    run, name = runs / "CartPole-v1", "online/params/output/kernel"
    for path, asked, iteration in ((run, None, 1), (run, 0, 0), (run / "checkpoints/0", None, 0)):
        found = load_trained(path, iteration=asked).agent.get_arrays()[name]
        np.testing.assert_array_equal(found, arrays(run, iteration)[name])


def test_scores_follow_the_seed(runs, capsys):
    def scores(seed):
        flags = ["--episodes=4", "--epsilon=0.7", "--max_steps_per_episode=500", f"--seed={seed}"]
        assert main(["evaluate", f"--base_dir={runs / 'CartPole-v1'}", *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["scores"]

    assert len(scores(1)) == 4 and scores(1) == scores(1) != scores(2)


@pytest.mark.parametrize(("game", "size"), [("Breakout", (160, 210)), ("CartPole-v1", (600, 400))])
def test_video(runs, tmp_path, capsys, game, size):
    assert main(["evaluate", str(runs / game), "--episodes=2", f"--video={tmp_path}/a.gif"]) == 0
    assert f"{game}, iteration 1: mean score" in capsys.readouterr().out
    with Image.open(tmp_path / "a.gif") as video:
        assert (video.size, video.n_frames) == (size, 6)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--iteration=9", "Choose from [0, 1]"),
        ("--game=Pong", "does not have the 2 actions"),
        ("--episodes=0", "at least 1"),
        ("--video=a.avi", ".mp4 or .gif"),
    ],
)
def test_mistakes(runs, capsys, flag, message):
    assert main(["evaluate", str(runs / "CartPole-v1"), flag]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("game", ["Breakout", "CartPole-v1"])
def test_record_plays_a_checkpoint_with_the_chosen_epsilon(runs, tmp_path, game):
    agreement = []
    for epsilon in (0.0, 1.0):
        record(tmp_path / str(epsilon), checkpoint=runs / game, epsilon=epsilon, steps=40)
        dataset = open_dataset(tmp_path / str(epsilon))
        assert (dataset.games, len(dataset)) == ([game], 40)
        agent, agrees = load_trained(runs / game, epsilon=0).agent, []
        for episode in dataset.episodes:
            frames = episode.observations
            greedy = [agent.begin_episode(frames[0]), *(agent.step(0, f) for f in frames[1:])]
            agrees.extend(greedy == episode.actions)
        agreement.append(np.mean(agrees))
    assert agreement[0] == 1 and agreement[1] < 0.8
