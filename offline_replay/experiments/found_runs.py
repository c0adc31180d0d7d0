"""Finds training runs, and reads what they stored. It needs neither their data nor a framework."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offline_replay.errors import DatasetError, MissingFileError, UsageError
from offline_replay.training.runs.record import Record
from offline_replay.training.runs.results import FILE_NAME, START_FILE_NAME, Results, read_results
from offline_replay.training.runs.stored_record import read_record

PathName = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class DataNotes:
    """What a run's data.json says."""

    fingerprint: str
    earlier: tuple[str, ...]  # the fingerprints that earlier releases gave it
    steps: int
    games: tuple[str, ...]
    runs: tuple[str, ...]  # the logged ones, as in "1"
    suffixes: tuple[str, ...]  # of each logged run, as in "0-49"
    mean_scores: dict[str, float]  # of the logged play, in the games where that is known
    sources: tuple[tuple[str | None, str, str], ...]  # each logged run's game, folder and suffixes


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """The run that another one fine-tunes by playing, up to the checkpoint that was taken."""

    updates: int
    curve: dict[int, float]


@dataclasses.dataclass(frozen=True)
class FoundRun:
    """A run in one game."""

    folder: Path
    results: Results
    config: str  # its label, and what tells it from other experiments of that label
    curve: dict[int, float]  # the mean score of each evaluation, by the updates before it
    record: Record | None  # None if its settings are not known
    data: DataNotes | None
    diverged: int | None  # the first iteration whose loss was not finite
    pretraining: Pretraining | None = None
    start_updates: int | None = None  # those of the checkpoint whose weights it started from

    @property
    def updates(self) -> int:
        """The updates before its last evaluation."""
        return max(self.curve)

    @property
    def logged_score(self) -> float | None:
        """The mean score of the play that it was trained on, if that is known."""
        if self.data is None:
            return None
        return self.data.mean_scores.get(self.results.game or "")


def as_paths(given: PathName | Iterable[PathName], name: str) -> list[PathName]:
    """The argument `name`, which is one path or several, as a list. Raises UsageError otherwise."""
    paths: list[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str):
        paths = list(given)
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"{name} must be a path, or a list of paths, not {given!r:.80}.")
    return paths


def find_runs(paths: Iterable[PathName]) -> list[FoundRun]:
    """Returns each run once for each of its games, however many ways it is named.

    Args:
        paths: Each is a run's base_dir, its results.json, or any folder above runs.

    Raises:
        DatasetError: If a path holds no run, or a run's results are damaged.
    """
    found: dict[Path, Path] = {}
    for name in paths:
        for file in _results_files(Path(name).expanduser()):
            found.setdefault(file.resolve(), file)
    return [run for file in found.values() for run in _read_runs(file)]


def training_folder(folder: Path) -> Path | None:
    """The run in whose folder `evaluate` saved these scores, if it did."""
    holder = folder.absolute().parent
    if holder.name == "evaluations" and (holder.parent / FILE_NAME).exists():
        return holder.parent
    return None


def _results_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    remedy = "Name the --base_dir of a training run, or a folder above some"
    if not path.exists():
        raise MissingFileError(path, "it does not exist", remedy)
    files = list(_results_under(path, set()))
    if not files:
        raise MissingFileError(path, f"it holds no {FILE_NAME}", remedy)
    return files


def _results_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if not folder.is_dir() or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    is_run = (folder / FILE_NAME).is_file()
    if is_run:
        yield folder / FILE_NAME
    for child in sorted(folder.iterdir()):
        if not (child.name.startswith(".") or (is_run and child.name == "checkpoints")):
            yield from _results_under(child, seen)


def _read_runs(file: Path) -> Iterator[FoundRun]:
    stored = read_results(file)
    if not (
        isinstance(stored.game, str | None)
        and isinstance(stored.seed, int | None)
        and all(isinstance(entry.updates, int) for entry in stored.iterations)
    ):
        cause = "its game, its seed or a count of updates has the wrong type"
        raise DatasetError(file, cause, "Run the same train command again, which rewrites it")
    home = file.parent
    training = stored
    trained_in = training_folder(file.parent)
    if trained_in is not None:
        home = trained_in
        training = read_results(trained_in)
    record = read_record(home)
    data = _read_data(home)
    diverged = _divergence(training, record, _last_update(stored))
    start = None
    start_updates = None
    if (home / START_FILE_NAME).exists():
        start = read_results(home / START_FILE_NAME)
        start_updates = _last_update(start)
    for results in stored.by_game():
        curve = _curve(results)
        pretraining = _pretraining(start, results, record)
        yield FoundRun(
            file.parent,
            results,
            results.config,
            curve,
            record,
            data,
            diverged,
            pretraining,
            start_updates,
        )


def _curve(results: Results) -> dict[int, float]:
    curve = {}
    for entry in results.iterations:
        if entry.eval_returns:
            updates = entry.scheduled_updates or entry.updates
            curve[updates] = sum(entry.eval_returns) / len(entry.eval_returns)
    return curve


def _pretraining(
    start: Results | None, results: Results, record: Record | None
) -> Pretraining | None:
    """None unless the run plays, and took all of its weights from a run of the same game."""
    if record is None or not any(entry.env_steps for entry in results.iterations):
        return None
    settings = record.settings
    takes_all = settings.get("init_checkpoint_dir") and settings.get("init_networks") is None
    if start is None or not takes_all:
        return None
    for earlier in start.by_game():
        if earlier.game == results.game:
            return Pretraining(_last_update(earlier), _curve(earlier))
    return None


def _last_update(results: Results) -> int:
    return max((entry.updates for entry in results.iterations), default=0)


def _divergence(results: Results, record: Record | None, length: int) -> int | None:
    """The first iteration whose loss was not finite, among those of the first `length` updates.

    Earlier releases trained on, and stored such a loss as null, like every loss of a stock agent.
    """
    if results.diverged is not None and length >= _last_update(results):
        return results.diverged
    has_loss = record is not None and "OfflineAgent.objective" in record.values
    before = 0
    for entry in results.iterations:
        is_lost = has_loss
        if entry.loss is not None:
            is_lost = not math.isfinite(entry.loss)
            has_loss = True
        if is_lost and before < entry.updates <= length:
            return entry.iteration
        before = entry.updates
    return None


def _read_data(folder: Path) -> DataNotes | None:
    """None if the file is missing or damaged, which stops no report."""
    try:
        return _parse_data(json.loads((folder / "data.json").read_bytes()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def _parse_data(fields: dict[str, Any]) -> DataNotes:
    def of_all_sources(name: str) -> tuple[str, ...]:
        return tuple(sorted({str(source[name]) for source in fields["sources"]}))

    scores = {game: float(score) for game, score in fields.get("mean_scores", {}).items()}
    sources = []
    for source in fields["sources"]:
        if "folder" in source:
            game = source["game"] and str(source["game"])
            sources.append((game, str(source["folder"]), str(source["suffixes"])))
    return DataNotes(
        fingerprint=str(fields["fingerprint"]),
        earlier=tuple(map(str, fields.get("earlier_fingerprints", ()))),
        steps=int(fields["steps"]),
        games=of_all_sources("game"),
        runs=of_all_sources("run"),
        suffixes=of_all_sources("suffixes"),
        mean_scores={game: score for game, score in scores.items() if math.isfinite(score)},
        sources=tuple(sources),
    )
