"""Makes a stored run: python -m tests.stored.make_run tests/stored/version_N

Add a folder when a format's version rises. Never make an existing one again: it stands for the
files that users already have.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from offline_replay import ReplayWriter, train

CONFIG = [
    "OfflineNetwork.hidden = (3,)",
    "WrappedFixedReplayBuffer.batch_size = 4",
    "FixedReplayRunner.training_steps = 12",
    "FixedReplayRunner.evaluation_steps = 0",
    "FixedReplayRunner.keep_checkpoints = 1",
]


def write_logs():
    """Step n has the observation (n, -n, n / 2, 1), the action n % 2 and the reward n / 4."""
    with ReplayWriter(
        "replay_logs", stack_size=1, environment="CartPole-v1", num_actions=2
    ) as writer:
        for n in range(12):
            observation = np.array([n, -n, n / 2, 1], np.float32)
            writer.add(observation, n % 2, n / 4, terminal=n in (4, 11), timeout=n == 7)


def train_until(base_dir, iterations):
    files = ["dqn", "cartpole"]
    train(base_dir, files, CONFIG, replay_dir="replay_logs", seed=3, num_iterations=iterations)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_logs()
    train_until("run", 1)
    train_until("never_stopped", 2)
    shutil.copy("never_stopped/checkpoints/1/agent.npz", "after_two_iterations.npz")
    shutil.rmtree("never_stopped")

    # What is left names no machine.
    shutil.rmtree("run/metrics", ignore_errors=True)
    for path in [*Path().rglob("events.out.*"), *Path().rglob(".*.lock")]:
        path.unlink()
    data = Path("run/data.json")
    data.write_text(data.read_text().replace(json.dumps(f"{Path.cwd()}/")[1:-1], ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
