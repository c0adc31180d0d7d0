"""Small data and short runs for the tests of training."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np

from offline_replay import ReplayWriter, record
from offline_replay.training.config.gin_files import load_gin
from offline_replay.training.train import train

ROOT = Path(__file__).parents[2]
SMALL_SCREEN = "AtariPreprocessing.screen_size = 20"
BRIEFLY = [
    "FixedReplayRunner.num_iterations = 2",
    "FixedReplayRunner.training_steps = 8",
    "FixedReplayRunner.evaluation_steps = 1",
    "FixedReplayRunner.max_steps_per_episode = 6",
    "WrappedFixedReplayBuffer.batch_size = 2",
]


@functools.cache
def recorded(base, game):
    """One recording for all the tests of a process, in two or more suffixes."""
    run = base / "recorded" / game / "1"
    record(run, game, steps=300, rows_per_suffix=160, max_steps_per_episode=70)
    return run


@functools.cache
def small_breakout(base):
    """Frames of 20 by 20, on which Dopamine's networks have a thirteenth of their weights."""
    run = base / "small" / "Breakout" / "1"
    load_gin(["dqn"], [SMALL_SCREEN])
    record(run, "Breakout", steps=300, rows_per_suffix=160, max_steps_per_episode=70)
    gin.clear_config()
    return run


def write_frames(folder, *, actions=4, reward=1.0, shape=(84, 84), ours=True, **metadata):
    with ReplayWriter(folder, **metadata) as writer:
        for step in range(40):
            writer.add(np.full(shape, step + 1, np.uint8), step % actions, reward, step % 20 == 19)
    if not ours:
        (folder / "metadata_ckpt.0.json").unlink()
    return folder


def train_briefly(base_dir, data, files, *bindings, **settings):
    return train(base_dir, files.split(), [*BRIEFLY, *bindings], replay_dir=data, **settings)


def train_command(base_dir, data, files, *bindings):
    return [
        "train",
        f"--base_dir={base_dir}",
        f"--replay_dir={data}",
        *(f"--gin_files={file}" for file in files.split()),
        *(f"--gin_bindings={binding}" for binding in (*BRIEFLY, *bindings)),
    ]


def python(*arguments, cwd=None, **variables):
    environment = os.environ | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


def arrays(base_dir, iteration):
    with np.load(base_dir / "checkpoints" / str(iteration) / "agent.npz") as file:
        return dict(file)


def scalars(base_dir, name):
    """What TensorBoard shows under this name."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(base_dir)).Reload().Tensors(name)
    assert [event.step for event in events] == list(range(len(events)))
    return [float(make_ndarray(event.tensor_proto)) for event in events]


def moved(before, after, prefix="online/"):
    """Whether every array of weights has changed and is still finite."""
    names = [name for name in before if name.startswith(prefix)]
    return bool(names) and all(
        np.isfinite(after[name]).all() and not np.array_equal(before[name], after[name])
        for name in names
    )


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


def write_vectors(folder, environment="CartPole-v1", **columns):
    """Six episodes of random CartPole-like steps, with rewards that follow the action."""
    random = np.random.default_rng(0)
    with ReplayWriter(folder, stack_size=1, environment=environment, num_actions=2) as writer:
        for step in range(60):
            observation, action = random.normal(size=4).astype(np.float32), step % 3 % 2
            writer.add(observation, action, float(action), step % 10 == 9, **columns)
    return folder


def train_tiny(base_dir, data, objective, **settings):
    """By the Python door: two iterations of three updates of a small dense network."""
    usual = {"stack_size": 1, "batch_size": 4, "num_iterations": 2, "training_steps": 12}
    usual |= {"evaluation_steps": 0, "show_progress": False, "replay_dir": data}
    usual |= {"network": {"convolutions": (), "hidden": (5, 5)}}
    return train(base_dir, objective=objective, **usual | settings)
