"""What the benchmarks share: a work folder, fair timing, and tables."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--work_dir", type=Path, default=Path("build/benchmarks"), help="kept between runs"
    )
    return arguments


def start(work_dir: Path) -> None:
    os.environ["OFFLINE_REPLAY_CACHE"] = str(work_dir.absolute() / "cache")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}\n"
    )


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """So that what is timed was packed by today's code."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, OFFLINE_REPLAY_CACHE=folder),
    ):
        yield


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Pins this thread, and those that it starts."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def microseconds(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.1
) -> dict[str, float]:
    """The median over rounds of each call's mean. Calls take turns, so drift hits all alike."""
    means: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            count, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < seconds or count < 2:
                call()
                count += 1
            means[name].append(1e6 * elapsed / count)
    return {name: statistics.median(values[1:]) for name, values in means.items()}  # 0 warms up


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """This process's own peak. getrusage would carry over its parent's."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 / 1e6 if peak else float("nan")


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
