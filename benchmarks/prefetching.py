"""Times the learner's CQL updates at the published size, fused and not, on JAX's default device.

    python -m benchmarks.prefetching data/Breakout/1

The sampler reads the given Atari logs. This needs no Dopamine, TensorFlow or emulator.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from benchmarks.workbench import print_table
from offline_replay import open_dataset
from offline_replay.agents.batch import as_batch
from offline_replay.agents.learner import Learner
from offline_replay.agents.objectives import CQL

BATCH_SIZE, GAMMA, UPDATE_PERIOD, TARGET_PERIOD = 32, 0.99, 4, 8000


def updater(learner: Learner, rows: Iterator[Any], count: int) -> Callable[[], int]:
    """A call makes the next `count` updates, each on its own batch, and returns `count`."""
    starts = itertools.count(0, count * UPDATE_PERIOD)

    def update() -> int:
        batch, start = as_batch(next(rows)._asdict(), GAMMA), next(starts)
        if start % TARGET_PERIOD == 0:
            learner.sync_target()
        if count == 1:
            learner.update(batch, 1.0, start)
        else:
            batches = jax.tree.map(lambda x: x.reshape(count, BATCH_SIZE, *x.shape[1:]), batch)
            steps = range(start, start + count * UPDATE_PERIOD, UPDATE_PERIOD)
            learner.train(batches, steps, TARGET_PERIOD)
        return count

    return update


def updates_a_second(learner: Learner, update: Callable[[], int], seconds: float) -> float:
    updates, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        updates += update()
    jax.block_until_ready(learner.online)
    return updates / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replay_dir")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fused", type=int, help="updates a call; by default as in training")
    args = parser.parse_args()
    source = open_dataset(args.replay_dir).transitions(seed=0)
    example = as_batch(source.sample(BATCH_SIZE)._asdict(), GAMMA)
    objective, optimizer = CQL(), optax.adam(5e-5, eps=3.125e-4)
    learner = Learner(
        objective, objective.networks(18), optimizer, jax.random.PRNGKey(0), example.states, example
    )
    learner.updates_a_call = args.fused or learner.updates_a_call
    table = []
    for count in sorted({1, learner.updates_a_call}):
        size = count * BATCH_SIZE
        feeds = {
            "No prefetch": source.batches(size, drop_last=True),
            "Prefetch 4": source.batches(size, drop_last=True, prefetch=4),
            "The same batches again": itertools.repeat(source.sample(size)),
        }
        calls = [updater(learner, rows, count) for rows in feeds.values()]
        updates_a_second(learner, calls[0], 1e-3)  # compiles
        rounds = [
            [updates_a_second(learner, call, args.seconds) for call in calls]
            for _ in range(args.rounds)
        ]
        table.append([count, *(f"{statistics.median(r):,.1f}" for r in zip(*rounds, strict=True))])
    title = f"Updates a second on {jax.devices()[0].device_kind}"
    print_table(title, ["Updates a call", *feeds], table)


if __name__ == "__main__":
    main()
