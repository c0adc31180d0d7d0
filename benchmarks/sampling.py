"""Times our batches beside Dopamine's, d3rlpy's and cpprb's, on the same emulator frames."""

from __future__ import annotations

import functools
import logging
import statistics
from pathlib import Path

import numpy as np

from benchmarks import peers, workbench
from benchmarks.recordings import saved_by_dopamine
from offline_replay import FixedReplayBuffer, open_dataset
from offline_replay.adapters.dopamine.base import OutOfGraphReplayBuffer
from offline_replay.storage.cache import packed_path
from offline_replay.system.progress import progress_bar

GAMES = ("Asterix", "Breakout", "Enduro", "MsPacman", "Pong", "Qbert", "Seaquest", "SpaceInvaders")
STEPS = 30_000  # 212 MB of raw frames, far more than a processor's caches hold
STOCK, THREADED = "Dopamine", "packed, 2 threads"
NOT_PEERS = ("memory", "packed", THREADED, "copying a batch")
SETTINGS = [(size, horizon) for size in (32, 256) for horizon in (1, 3)]

Times = dict[str, float]


def time_transitions(folder: Path, horizon: int) -> dict[int, Times]:
    dataset = open_dataset(folder)
    stock = OutOfGraphReplayBuffer((84, 84), 4, dataset.checkpoints[0].rows, 32, horizon)
    stock.load(str(folder), 0)
    ours = functools.partial(FixedReplayBuffer, data_dir=folder, update_horizon=horizon, seed=0)
    buffers = {"memory": ours(storage="memory"), "packed": ours(), THREADED: ours(threads=2)}
    for buffer in buffers.values():  # also starts the second thread, before any pinning
        batch = buffer.sample_transition_batch(256)
        for mine, theirs in zip(batch, stock.sample_transition_batch(256, batch[7]), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=1e-6, strict=True)
    samplers = {name: b.sample_transition_batch for name, b in ({STOCK: stock} | buffers).items()}
    samplers["Dopamine JAX"] = peers.dopamine_jax(dataset, horizon, compress=True)
    samplers["Dopamine JAX, uncompressed"] = peers.dopamine_jax(dataset, horizon, compress=False)
    if horizon == 1:
        samplers |= {"d3rlpy": peers.d3rlpy(dataset), "cpprb": peers.cpprb(dataset)}

    times = {}
    for size in (32, 256):
        calls = {name: functools.partial(sample, size) for name, sample in samplers.items()}
        calls["copying a batch"] = np.stack([calls["packed"]()[field] for field in (0, 3)]).copy
        threaded = calls.pop(THREADED)
        with workbench.on_cores(1):
            times[size] = workbench.microseconds(calls)
        times[size] |= workbench.microseconds({THREADED: threaded})
    return times


def time_other_batches(folder: Path) -> Times:
    dataset, rng = open_dataset(folder), np.random.default_rng(0)
    uniform, prioritized = dataset.transitions(seed=0), dataset.prioritized_transitions(seed=0)
    windows, plain = dataset.sequences(30, seed=0), peers.plain_sequences(dataset, 30)
    positions = rng.integers(len(windows), size=64)
    for mine, theirs in zip(windows[positions], plain(positions), strict=True):
        np.testing.assert_array_equal(mine, theirs)
    calls = {
        "uniform": lambda: uniform.sample(32),
        "prioritized": lambda: prioritized.update(prioritized.sample(32).indices, rng.random(32)),
        "sequences": lambda: windows.sample(64),
        "plain": lambda: plain(rng.integers(len(windows), size=64)),
    }
    with workbench.on_cores(1):
        return workbench.microseconds(calls, seconds=0.2)


def report(
    folders: dict[str, Path],
    transitions: dict[tuple[int, int], dict[str, Times]],
    others: dict[str, Times],
) -> None:
    first = transitions[32, 1]
    names = list(next(iter(first.values())))
    workbench.print_table(
        "Microseconds a batch of 32, at horizon 1",
        ["Game", *names],
        [[game, *(f"{times[name]:,.0f}" for name in names)] for game, times in first.items()],
    )

    def speedups(by_game: dict[str, Times], name: str) -> str:
        ratios = [times[STOCK] / times[name] for times in by_game.values() if name in times]
        return f"{statistics.median(ratios):.1f} ({min(ratios):.1f})" if ratios else "-"

    rows = [[name, *(speedups(transitions[s], name) for s in SETTINGS)] for name in names[1:]]
    workbench.print_table(
        "Times as fast as OutOfGraphReplayBuffer: the median game (the worst game)",
        ["", *(f"batch {size}, horizon {horizon}" for size, horizon in SETTINGS)],
        rows,
    )
    for peer in (name for name in names if name not in NOT_PEERS):
        lead, game = min(
            (times[peer] / times["packed"], game)
            for by_game in transitions.values()
            for game, times in by_game.items()
            if peer in times
        )
        print(f"Packed, at worst, is {lead:.2f} times as fast as {peer} ({game})")
    print()

    rows = []
    for game, times in others.items():
        (checkpoint,) = open_dataset(folders[game]).checkpoints
        source = checkpoint.files.columns["observation"]
        gzipped, packed = source.size(), packed_path(source).stat().st_size
        rows.append([
            game, f"{gzipped / checkpoint.rows:.0f}", f"{packed / gzipped:.2f}",
            f"{times['prioritized'] / times['uniform']:.2f}", f"{times['sequences'] / 1000:.1f}",
            f"{times['plain'] / times['sequences']:.1f}",
        ])  # fmt: skip
    header = ["Game", "gzip, bytes a frame", "packed size / gzip", "prioritized time / uniform"]
    header += ["64 sequences of 30, ms", "times as fast as a plain loader"]
    workbench.print_table("Size, priorities and sequences, from the packed store", header, rows)


def main() -> None:
    parser = workbench.parser(__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES)
    args = parser.parse_args()
    workbench.start(args.work_dir)
    logging.disable(logging.WARNING)
    folders = {game: saved_by_dopamine(args.work_dir, game, STEPS) for game in args.games}
    transitions: dict[tuple[int, int], dict[str, Times]] = {setting: {} for setting in SETTINGS}
    others = {}
    with progress_bar("Timing", len(folders), "game") as bar:
        for game, folder in folders.items():
            for horizon in (1, 3):
                for size, times in time_transitions(folder, horizon).items():
                    transitions[size, horizon][game] = times
            others[game] = time_other_batches(folder)
            bar.update()
    report(folders, transitions, others)


if __name__ == "__main__":
    main()
