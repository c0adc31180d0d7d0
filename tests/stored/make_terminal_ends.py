"""Made tests/stored/terminal_ends with the first release. Never make it again.

Its logs end on terminals, and that release drew no transition whose horizon passed a file's
newest row. So its priorities and positions count fewer transitions than the logs hold.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from offline_replay import (
    FixedReplayBuffer,
    PrioritizedFixedReplayBuffer,
    ReplayWriter,
    export,
    open_dataset,
    train,
)
from tests.stored.make_run import CONFIG

BUFFER = {"data_dir": "replay_logs", "stack_size": 2, "update_horizon": 2, "batch_size": 4}
LENGTHS = ((5, 4), (3, 6), (7,))  # of each suffix's episodes


def write_logs():
    """Step n, from 1, has the observation (n, -n, n / 2, 1), the action n % 2, the reward n / 4."""
    n = 0
    with ReplayWriter(
        "replay_logs", stack_size=2, environment="CartPole-v1", num_actions=2
    ) as writer:
        for lengths in LENGTHS:
            for length in lengths:
                for step in range(length):
                    n += 1
                    observation = np.array([n, -n, n / 2, 1], np.float32)
                    writer.add(observation, n % 2, n / 4, terminal=step == length - 1)
            writer.finish_suffix()


def saved_buffer(buffer, folder):
    for _ in range(3):
        indices = buffer.sample_transition_batch()[7]
        if hasattr(buffer, "set_priority"):
            buffer.set_priority(indices, indices / 8 + 0.25)
    os.mkdir(folder)
    buffer.save(folder, 0)
    valid = [i for i in range(len(buffer._store["action"])) if buffer.is_valid_transition(i)]
    facts = {"valid": valid, "next": [buffer.sample_index_batch(4) for _ in range(3)]}
    if hasattr(buffer, "get_priority"):
        facts["priorities"] = buffer.get_priority(valid).tolist()
    return facts


def saved_position(transitions):
    batches = transitions.batches(4, epochs=2, seed=5)
    seen = [next(batches).indices.tolist() for _ in range(2)]
    return {
        "seen": seen,
        "state": batches.get_state(),
        "next": [b.indices.tolist() for b in batches],
    }


def saved_sampler(sampler):
    indices = sampler.sample(6).indices
    sampler.update(indices, indices / 8 + 0.25)
    state = sampler.get_state()
    return {
        "state": state | {"priorities": state["priorities"].tolist()},
        "updated": indices.tolist(),
        "priorities": sampler.priorities(indices).tolist(),
    }


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_logs()
    dataset = open_dataset("replay_logs")
    facts = {
        "fingerprint": dataset.fingerprint(),
        "uniform": saved_buffer(FixedReplayBuffer(**BUFFER, seed=1), "uniform"),
        "prioritized": saved_buffer(PrioritizedFixedReplayBuffer(**BUFFER, seed=1), "prioritized"),
        "position": saved_position(dataset.transitions(2, 2)),
        "sampler": saved_sampler(dataset.prioritized_transitions(stack_size=2, update_horizon=2)),
    }
    Path("facts.json").write_text(json.dumps(facts) + "\n")
    export(dataset.best_episodes(2), "export")
    export(dataset, "shards", "shards", shards=2)
    files = ["dqn", "cartpole", "prioritized"]
    train("run", files, CONFIG, replay_dir="replay_logs", seed=3, num_iterations=1)

    # What is left names no machine.
    shutil.rmtree("run/metrics", ignore_errors=True)
    for path in [*Path().rglob("events.out.*"), *Path().rglob(".*.lock")]:
        path.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(json.dumps(f"{Path.cwd()}/")[1:-1], ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
