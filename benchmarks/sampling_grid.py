"""Times larger batches, a longer horizon, two threads, priorities and sequences, on a few games."""

import logging
import statistics

import numpy as np

from benchmarks import peers, recordings, workbench
from benchmarks.samplers import NOT_PEERS, PACKED, STOCK, THREADED, calls_for, fill, first_suffix
from offline_replay import Dataset
from offline_replay.system.progress import progress_bar

# From nearly still to the busiest, with one that scrolls.
GAMES = ("Pong", "Breakout", "Seaquest", "Robotank", "JourneyEscape")
SETTINGS = [(size, horizon) for size in (32, 256) for horizon in (1, 3)]

Times = dict[str, float]


def time_transitions(dataset: Dataset, horizon: int) -> dict[int, Times]:
    samplers, times = fill(dataset, horizon, threaded=True), {}
    for size in (32, 256):
        calls = calls_for(samplers, size)
        threaded = calls.pop(THREADED)
        with workbench.on_cores(1):
            times[size] = workbench.microseconds(calls)
        times[size] |= workbench.microseconds({THREADED: threaded})
    return times


def time_other_batches(dataset: Dataset) -> Times:
    rng = np.random.default_rng(0)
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


def report(transitions: dict[tuple[int, int], dict[str, Times]], others: dict[str, Times]) -> None:
    names = list(next(iter(transitions[32, 1].values())))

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
            (times[peer] / times[PACKED], game)
            for by_game in transitions.values()
            for game, times in by_game.items()
            if peer in times
        )
        print(f"Packed, at worst, is {lead:.2f} times as fast as {peer} ({game})")
    print()

    rows = [
        [
            game, f"{times['prioritized'] / times['uniform']:.2f}",
            f"{times['sequences'] / 1000:.1f}", f"{times['plain'] / times['sequences']:.1f}",
        ]
        for game, times in others.items()
    ]  # fmt: skip
    header = ["Game", "prioritized time / uniform", "64 sequences of 30, ms"]
    header.append("times as fast as a plain loader")
    workbench.print_table("Priorities and sequences, from the packed store", header, rows)


def main() -> None:
    parser = workbench.parser(__doc__)
    recordings.add_arguments(parser, GAMES)
    args = parser.parse_args()
    workbench.start(args.work_dir)
    logging.disable(logging.WARNING)
    folders, others = recordings.chosen_folders(args), {}
    transitions: dict[tuple[int, int], dict[str, Times]] = {setting: {} for setting in SETTINGS}
    with workbench.empty_cache(), progress_bar("Timing", len(folders), "game") as bar:
        for game, folder in folders.items():
            dataset = first_suffix(folder)
            for horizon in (1, 3):
                for size, times in time_transitions(dataset, horizon).items():
                    transitions[size, horizon][game] = times
            others[game] = time_other_batches(dataset)
            bar.update()
    report(transitions, others)


if __name__ == "__main__":
    main()
