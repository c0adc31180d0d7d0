"""Times a batch of 32 beside Dopamine's, d3rlpy's and cpprb's, on every game's emulator frames."""

import contextlib
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import recordings, workbench
from benchmarks.samplers import MEMORY, NOT_PEERS, PACKED, STOCK, calls_for, fill, first_suffix
from offline_replay.storage.cache import ensure_packed
from offline_replay.system.progress import progress_bar
from offline_replay.system.resources import core_count

_MAX_WORKERS = 2  # each holds about 3 GB of buffers
_calls: dict[str, Callable[[], object]] = {}  # a worker's, between filling and timing


class Packing(NamedTuple):
    codec: str
    gzip_bytes: float  # a frame
    times_gzip: float
    frames_a_second: float  # of processor time, unzipping included


class Result(NamedTuple):
    packing: Packing
    times: dict[str, float]

    def lead(self, ours: str, peer: str) -> float:
        return self.times[peer] / self.times[ours]


def warm_up(folder: Path) -> None:
    """Loads the compiled packer, so that no game is charged for it."""
    logging.disable(logging.WARNING)
    with workbench.empty_cache():
        ensure_packed(first_suffix(folder).checkpoints[0].files.columns["observation"])


def prepare(folder: Path) -> Packing:
    _calls.clear()
    dataset = first_suffix(folder)
    (checkpoint,) = dataset.checkpoints
    source, started = checkpoint.files.columns["observation"], time.process_time()
    with workbench.empty_cache():  # the buffers keep the packed file mapped
        packed = ensure_packed(source, lambda _: None)
        speed = checkpoint.rows / (time.process_time() - started)
        _calls.update(calls_for(fill(dataset, horizon=1), 32))
    sizes = (source.size() / checkpoint.rows, len(packed.content) / source.size())
    return Packing(packed.description.codec, *sizes, speed)


def time_prepared() -> dict[str, float]:
    with workbench.on_cores(1):
        return workbench.microseconds(_calls, rounds=9, seconds=0.04)


def measure(folders: dict[str, Path]) -> dict[str, Result]:
    """Workers fill their buffers side by side. Then each is timed while the others rest."""
    names, results, spawn = list(folders), {}, multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack, progress_bar("Timing", len(names), "game") as bar:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, warm_up, (folders[names[0]],)))
            for _ in range(min(_MAX_WORKERS, core_count(), len(names)))
        ]
        for start in range(0, len(names), len(workers)):
            turn = dict(zip(names[start:], workers, strict=False))
            filling = {name: worker.submit(prepare, folders[name]) for name, worker in turn.items()}
            packings = {name: future.result() for name, future in filling.items()}
            for name, worker in turn.items():
                results[name] = Result(packings[name], worker.submit(time_prepared).result())
                bar.update()
    return results


def report(results: dict[str, Result]) -> None:
    names = list(next(iter(results.values())).times)
    header = ["Game", *names, "packed, times as fast as Dopamine"]
    header += ["codec", "gzip, bytes a frame", "packed size / gzip"]
    rows = [
        [
            game, *(f"{result.times[name]:,.0f}" for name in names),
            f"{result.lead(PACKED, STOCK):.1f}", result.packing.codec,
            f"{result.packing.gzip_bytes:,.0f}", f"{result.packing.times_gzip:.2f}",
        ]
        for game, result in results.items()
    ]  # fmt: skip
    workbench.print_table("Microseconds a batch of 32, at horizon 1, on one core", header, rows)

    def row(label: str, figure: Callable[[Result], float], form: str, worst=min) -> list[str]:
        figures = {game: figure(result) for game, result in results.items()}
        game = worst(figures, key=figures.get)
        return [
            label,
            f"{statistics.median(figures.values()):{form}}",
            f"{figures[game]:{form}}",
            game,
        ]

    pairs = [(PACKED, peer) for peer in names if peer not in NOT_PEERS] + [(MEMORY, STOCK)]
    rows = [
        row(f"{ours}, times as fast as {peer}", lambda r, pair=(ours, peer): r.lead(*pair), ".1f")
        for ours, peer in pairs
    ]
    rows.append(row("packed size / gzip", lambda r: r.packing.times_gzip, ".2f", max))
    rows.append(
        row("frames packed a second, on one core", lambda r: r.packing.frames_a_second, ",.0f")
    )
    workbench.print_table(f"Over {len(results)} games", ["", "Median", "Worst", "Worst game"], rows)


def main() -> None:
    parser = workbench.parser(__doc__)
    recordings.add_arguments(parser, recordings.DQN_REPLAY_GAMES)
    args = parser.parse_args()
    workbench.start(args.work_dir)
    report(measure(recordings.chosen_folders(args)))


if __name__ == "__main__":
    main()
