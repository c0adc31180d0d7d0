"""Times CQL's training step on packed data, with and without prefetch, on JAX's default device.

It runs the baselines' own step at the published settings, but not the runner, so it needs
neither Dopamine nor TensorFlow.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.workbench import print_table
from offline_replay import open_dataset
from offline_replay.agents.learner import Learner
from offline_replay.agents.networks import OfflineNetwork
from offline_replay.agents.objectives import CQL, Batch

OBJECTIVE, OPTIMIZER = CQL(), optax.adam(5e-5, eps=3.125e-4)
NETWORK = OfflineNetwork(num_actions=18, heads=OBJECTIVE.heads)


def updates_a_second(batches: Iterator[Any], updates: int) -> float:
    first = next(batches)
    learner = Learner(OBJECTIVE, NETWORK, OPTIMIZER, jax.random.PRNGKey(0), first.state)
    weights = np.ones(len(first.state), np.float32)
    jax.block_until_ready(learner.optimizer_state)
    started = time.perf_counter()
    for step, rows in enumerate(itertools.islice(batches, updates)):
        discounts = np.where(rows.terminal, 0, 0.99).astype(np.float32)
        batch = Batch(rows.state, rows.action, rows.reward, discounts, rows.next_state)
        learner.update(batch, weights, step)
    jax.block_until_ready(learner.online)
    return updates / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replay_dir")
    parser.add_argument("--updates", type=int, default=2000)
    args = parser.parse_args()
    source, rows = open_dataset(args.replay_dir).transitions(seed=0), []
    for size in (32, 256):
        feeds = {
            "No prefetch": source.batches(size, drop_last=True),
            "Prefetch 4": source.batches(size, drop_last=True, prefetch=4),
            "One batch, reused": itertools.repeat(source.sample(size)),
        }
        updates_a_second(feeds["No prefetch"], 20)  # compiles
        rounds = [[updates_a_second(f, args.updates) for f in feeds.values()] for _ in range(3)]
        rows.append([size, *(f"{statistics.median(r):,.0f}" for r in zip(*rounds, strict=True))])
    print_table(f"Updates a second on {jax.devices()[0].device_kind}", ["Batch", *feeds], rows)


if __name__ == "__main__":
    main()
