"""Planning and refusals. No test here gets as far as training."""

import dataclasses
import fcntl
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import psutil
import pytest

from offline_replay import ReplayWriter
from offline_replay.cli.main import main
from offline_replay.errors import DatasetError, DatasetWarning, UsageError
from offline_replay.experiments.sweep import run_sweep
from offline_replay.experiments.sweep_data import write_data
from offline_replay.experiments.sweep_job import Status, is_finished, run_job
from offline_replay.experiments.sweep_plan import plan_sweep
from offline_replay.training.runs.results import Iteration, Results, write_results
from tests.loopback_cluster import wait_for

SWEEP = ["sweep", "--base_dir=out", "--replay_dir=data", "--games=Pong", "--configs=mine.gin"]


def write_logs(folder, action=0):
    with ReplayWriter(folder, rows_per_suffix=10) as writer:
        for _ in range(2):
            writer.add_episode(np.ones((6, 2)), np.full(6, action), np.zeros(6))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in ("Pong/1", "Pong/2", "Breakout/1"):
        write_logs(f"data/{run}/replay_logs")
    Path("shared.gin").write_text("CQL.alpha = 2.0\nRunner.num_iterations = 2\n")
    Path("mine.gin").write_text("include 'cql.gin'\ninclude 'shared.gin'\n")


def plan(configs=("mine.gin",), data="data", **options):
    return plan_sweep("out", [data], configs, **{"games": ["Pong"], **options})


def as_if_trained(job, iterations=2):
    job.folder.mkdir(parents=True, exist_ok=True)
    write_data(job.folder, job.data)
    job.asked.write(job.folder)
    done = [Iteration(i, 100 * (i + 1), [float(job.seed)]) for i in range(iterations)]
    write_results(job.folder, Results(job.game, job.config, job.seed, 2, done))
    return job


def test_every_combination_has_its_folder_and_its_games_data(tmp_path):
    jobs = plan(["dqn,cql+one_percent"], games=[], seeds="3-4", runs="1", gin_files=["small"])
    assert [str(job.folder.relative_to(tmp_path)) for job in jobs] == [
        f"out/{game}/{config}+small/seed_{seed}"
        for seed in (3, 4)
        for game in ("Breakout", "Pong")
        for config in ("dqn", "cql+one_percent")
    ]
    assert jobs[-1].command()[3:] == [
        "train",
        f"--base_dir={jobs[-1].folder}",
        "--game=Pong",
        "--label=cql+one_percent+small",
        "--seed=4",
        f"--replay_dir={tmp_path}/data/Pong/1/replay_logs",
        "--gin_files=cql",
        "--gin_files=one_percent",
        "--gin_files=small",
    ]
    assert not Path("out").exists()


def test_data_of_no_known_game_needs_one_named():
    write_logs("data/unnamed/1")
    with pytest.raises(UsageError, match="Name one in --games"):
        plan(data="data/unnamed", games=[])
    assert plan(data="data/unnamed", games=["ms_pacman"])[0].game == "MsPacman"
    with pytest.warns(DatasetWarning, match="unnamed/1 does not say"):
        assert len(plan(games=[])) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--configs=cqll"], "no gin file 'cqll'"),
        (["--configs=cql", "--configs=cql.gin"], "both be called cql"),
        (["--games=Qbert"], "no game 'Qbert'"),
        (["--runs=9"], "no run '9'"),
        (["--suffixes=7"], "no suffix 7"),
        (["--seeds=-1"], "seeds as in 0-4"),
        (["--seeds=0-999998", "--grid=CQL.alpha=1,2"], "at most 100,000 runs"),
        (["--workers=0"], "at least 1"),
        (["--gin_bindings=A.b = text"], "Text needs its own quotes"),
        (["--gin_bindings=A.b = ("], "cannot be read"),
        (["--base_dir=data/runs"], "outside the data"),
        (["--replay_dir=mine.gin"], "is a file"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, capsys, flags, message):
    before = sorted(tmp_path.rglob("*"))
    assert main([*SWEEP, *flags]) == 1
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


def test_runs_never_land_in_a_games_folder_of_data():
    with pytest.raises(DatasetError, match="outside the data"):
        plan_sweep("data", ["data/Pong"], ["cql"])


def test_a_finished_sweep_only_reports_and_imports_only_what_checks_its_settings():
    for job in plan(seeds="1,2,6"):
        as_if_trained(job)
    script = (
        "import sys; from offline_replay.cli.main import main; assert not main(sys.argv[1:])\n"
        "assert not {'tensorflow', 'dopamine', 'distributed'} & set(sys.modules)\n"
        # It needs JAX to compare the runs' settings, but must leave the GPUs to the runs.
        "assert sys.modules['jax'].config.jax_platforms == 'cpu'"
    )
    command = [sys.executable, "-c", script, *SWEEP, "--seeds=1,2"]
    ended = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "2 already finished" in ended.stderr
    assert "| 1.00, 2.00   | 1.50 |" in ended.stdout
    assert Path("out/report.md").read_text() == ended.stdout
    assert Path("out/curves.png").exists()
    assert not list(Path("out").rglob("train.log"))


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gin_bindings": ["CQL.alpha = 4.0"]}, r"CQL.alpha = 2.0 \(now 4.0\)"),
        ({"gin_bindings": ["CQL.alpha = 4.0"], "seeds": 1}, "CQL.alpha"),
        ({"gin_bindings": ["FixedReplayRunner.evaluation_steps = 1"]}, "steps = 125000"),
        ({"suffixes": "0"}, "other data"),
        ({"runs": "1"}, "other data"),
        ({"skip_bad": True}, "no --skip_bad"),
    ],
)
def test_a_run_of_other_settings_is_refused(change, message, iterations):
    as_if_trained(plan()[0], iterations)
    with pytest.raises(DatasetError, match=message):
        plan(**change)


def test_a_change_in_an_included_file_or_in_the_data_is_seen():
    as_if_trained(plan()[0])
    shutil.copytree("data", "other")
    shutil.rmtree("other/Pong/2")
    write_logs("other/Pong/2/replay_logs", action=1)
    with pytest.raises(DatasetError, match="other data"):
        plan(data="other")
    Path("shared.gin").write_text("Runner.num_iterations = 2\n")
    with pytest.raises(DatasetError, match=r"CQL.alpha = 2.0 \(now 1.0\)"):
        plan()


def test_what_changes_no_score_is_no_change():
    as_if_trained(plan()[0])
    shutil.copytree("data", "copy", copy_function=shutil.copy)
    Path("shared.gin").write_text("# Tuned.\nRunner.num_iterations=2\nCQL:\n  alpha = 2.00\n")
    assert is_finished(plan(data="copy", gin_bindings=["FixedReplayBuffer.prefetch = 9"])[0])


def test_a_run_can_be_made_longer_but_not_shorter():
    as_if_trained(plan()[0])
    bindings = ["Runner.num_iterations = 2", "FixedReplayRunner.num_iterations = 3"]
    assert not is_finished(plan(gin_bindings=bindings)[0])
    with pytest.raises(DatasetError, match="2 iterations, and this sweep asks for 1"):
        is_finished(plan(gin_bindings=["Runner.num_iterations = 1"])[0])


def test_a_run_that_never_got_going_takes_new_settings():
    as_if_trained(plan(gin_bindings=["CQL.alpha = 4.0"])[0], iterations=0)
    assert not is_finished(plan()[0])


def test_a_run_put_there_by_hand_is_refused():
    first, second = plan(seeds="0-1")
    shutil.copytree(as_if_trained(first).folder, second.folder)
    with pytest.raises(DatasetError, match="holds Pong mine seed 0, and not Pong mine seed 1"):
        is_finished(second)
    (second.folder / "sweep.json").unlink()
    with pytest.raises(DatasetError, match="no sweep started"):
        plan()


@pytest.mark.parametrize("name", ["sweep.json", "results.json"])
def test_files_of_a_newer_release_are_refused(name):
    job = as_if_trained(plan()[0])
    file = job.folder / name
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 99}))
    with pytest.raises(DatasetError, match="Upgrade"):
        is_finished(job)


def test_damaged_results_are_left_for_training_to_rewrite():
    job = as_if_trained(plan()[0])
    (job.folder / "results.json").write_text("{")
    assert not is_finished(job)


def test_a_gin_file_edited_during_the_sweep_is_not_trained_on():
    (job,) = plan()
    Path("shared.gin").write_text("CQL.alpha = 3.0\n")
    outcome = run_job(job)
    assert outcome.status is Status.FAILED
    assert "shared.gin has changed" in outcome.problem


def test_a_failure_is_told_in_the_words_of_its_log(capsys):
    jobs = [dataclasses.replace(job, flags=("--gin_files=gone",)) for job in plan(seeds="0-1")]
    assert [outcome.status for outcome in run_sweep(jobs, Path("out"))] == [Status.FAILED] * 2
    said = capsys.readouterr().err
    assert "Pong mine seed 1: failed. There is no gin file 'gone'" in said
    assert f"See {jobs[1].folder}/train.log" in said


def test_it_waits_for_a_train_command_that_has_the_folder():
    job = as_if_trained(plan()[0], iterations=1)
    log = job.folder / "train.log"
    with ThreadPoolExecutor(1) as pool:
        with filelock.FileLock(job.folder / ".train.lock"), pytest.warns(match="Waiting for it"):
            outcome = pool.submit(run_job, job)
            wait_for(lambda: log.exists() and "waiting" in log.read_text())
            as_if_trained(job)
        assert outcome.result().status is Status.SKIPPED


def test_sigterm_ends_the_runs_in_progress_and_starts_no_more():
    command = [sys.executable, "-m", "offline_replay", *SWEEP, "--seeds=0-2", "--workers=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as sweep:
        try:
            wait_for(lambda: len(psutil.Process(sweep.pid).children()) == 2)
            trainers = psutil.Process(sweep.pid).children()
        finally:
            sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(60) == 130
    assert not any(trainer.is_running() for trainer in trainers)
    logs = sorted(Path("out").rglob("train.log"))
    assert [log.parent.name for log in logs] == ["seed_0", "seed_1"]
    with logs[0].open() as log:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_packed_copy_and_a_released_record_are_the_same_data():
    job = as_if_trained(plan()[0])
    assert main(["pack", "data", "--out_dir=packed"]) == 0
    assert is_finished(plan(data="packed")[0])
    write_data(job.folder, dataclasses.replace(job.data, content=None))
    assert is_finished(plan()[0])
    with pytest.raises(DatasetError, match="other data"):
        plan(runs="1")


def test_a_binding_must_reach_one_config():
    assert len(plan(["dqn", "cql"], gin_bindings=["CQL.alpha = 3"])) == 2
    for binding in ("CQL.alpha = 3", "rows.count = 3", "OfflineNetwork.hidden = (3,)"):
        with pytest.raises(UsageError, match="no effect on any of scaled_ql"):
            plan(["scaled_ql"], gin_bindings=[binding])


def test_data_that_was_replaced_since_the_sweep_began_is_not_trained_on():
    (job,) = plan(runs="1")
    shutil.rmtree("data/Pong/1")
    write_logs("data/Pong/1/replay_logs", action=1)
    outcome = run_job(job)
    assert outcome.status is Status.FAILED and "has changed since" in outcome.problem


def test_edited_code_is_another_experiment(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own.gin").write_text("import swept\ninclude 'mine.gin'\nOfflineAgent.objective = @Own()")
    for heads in (1, 2):
        code = f"import offline_replay\nclass Own(offline_replay.DQN):\n    heads = {heads}"
        Path("swept.py").write_text(code)
        monkeypatch.delitem(sys.modules, "swept", raising=False)
        if heads == 1:
            as_if_trained(plan(["own.gin"])[0])
    with pytest.raises(DatasetError, match=r"@Own\(\) \[code"):
        plan(["own.gin"])
