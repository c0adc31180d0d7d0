"""Sweeps of real training processes. Each is slow to start, so there are only three."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from offline_replay import ReplayWriter
from offline_replay.cli.main import main
from offline_replay.training.runs.results import read_results
from tests.loopback_cluster import LoopbackCluster, wait_for

CONFIG = """
import sudden_death
OfflineNetwork.hidden = (8,)
Runner.num_iterations = 2
Runner.training_steps = 16
Runner.evaluation_steps = 20
"""
# A user's module in the working folder. It kills the first process that saves iteration 1.
# The sweep imports it too, in pytest's own process, which it must leave alone.
SUDDEN_DEATH = """
import os, pathlib, signal, sys

mkdir = pathlib.Path.mkdir

def mkdir_or_die(path, *arguments, **options):
    if path.parts[-2:] == (".scratch", "1") and not os.path.exists("died"):
        pathlib.Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    mkdir(path, *arguments, **options)

if sys.argv[1:2] == ["train"]:
    pathlib.Path.mkdir = mkdir_or_die
"""
SWEEP = ["sweep", "--base_dir=out", "--replay_dir=data", "--configs=dqn+cartpole+tiny.gin"]
RUNS = Path("out/CartPole-v1/dqn+cartpole+tiny")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.gin").write_text(CONFIG)
    Path("sudden_death.py").write_text(SUDDEN_DEATH)
    random = np.random.default_rng(0)
    with ReplayWriter("data", stack_size=1, environment="CartPole-v1", num_actions=2) as writer:
        for _ in range(5):
            observations = random.normal(size=(20, 4)).astype(np.float32)
            writer.add_episode(observations, random.integers(2, size=20), np.ones(20))


def starts(run):
    return (run / "train.log").read_text().count(" -m offline_replay train ")


def sweep_and_kill_the_worker(command, run, cluster_folder, cache_dir):
    with ThreadPoolExecutor(1) as pool, LoopbackCluster(cluster_folder) as cluster:
        doomed = cluster.add_worker()
        sweep = pool.submit(main, [*command, "--scheduler", cluster.address])
        children = psutil.Process(doomed.pid).children
        (orphan,) = wait_for(lambda: [child for child in children() if "train" in child.cmdline()])
        orphan.suspend()  # long before it takes the runner's own lock
        try:
            assert orphan.environ()["OFFLINE_REPLAY_CACHE"] == str(cache_dir)
            doomed.kill()
            heir = cluster.add_worker()
            wait_for(lambda: "waiting for it" in (run / "train.log").read_text())
            assert not psutil.Process(heir.pid).children()
        finally:
            orphan.resume()
        return sweep.result(600)


def test_a_sweep_outlives_a_killed_run_and_then_a_killed_worker(
    capsys, tmp_path_factory, cache_dir
):
    command = [*SWEEP, "--seeds=0-1"]
    broken, sound = RUNS / "seed_0", RUNS / "seed_1"
    assert main(command) == 1
    table, said = capsys.readouterr()
    assert "seed 0: failed. Killed by signal 9" in said
    assert "1 trained, 1 failed" in said
    assert "seed 0 failed, and is left out" in table
    (kept,) = read_results(broken).iterations

    assert not sweep_and_kill_the_worker(
        command, broken, tmp_path_factory.mktemp("dask"), cache_dir
    )
    results = [read_results(broken), read_results(sound)]
    assert results[0].iterations[0] == kept  # timings included, so it was not trained again
    assert [(run.seed, len(run.iterations)) for run in results] == [(0, 2), (1, 2)]
    assert (starts(broken), starts(sound)) == (2, 1)
    assert "1 of 2 iterations are done" in (broken / "train.log").read_text()
    scores = capsys.readouterr().out.splitlines()[2].split("|")[5].split(",")
    expected = [run.iterations[-1].mean_return for run in results]
    assert list(map(float, scores)) == pytest.approx(expected, abs=0.051)
