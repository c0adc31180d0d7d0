"""What the importers share: the output folder, the reuse of finished work, and the report."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from offline_replay.errors import DatasetError, warn
from offline_replay.formats.writing import publishing

USE_ANOTHER_FOLDER = "Import into another folder, or remove this one first"


@dataclasses.dataclass(frozen=True)
class ImportReport:
    """What an import left in `folder`. The counts include the suffixes that were reused."""

    folder: Path
    suffixes: tuple[int, ...]
    reused: tuple[int, ...]
    steps: int
    episodes: int
    frames_without: dict[str, int]  # Atari-HEAD only: "action", "image" and "reward"

    def __str__(self) -> str:
        reused = f", {len(self.reused)} from an earlier import" if self.reused else ""
        return (
            f"{self.folder}: steps {self.steps:,}, episodes {self.episodes:,}, "
            f"suffixes {len(self.suffixes)}{reused}"
        )


def logs_folder(out_dir: str | os.PathLike[str], source: str | os.PathLike[str]) -> Path:
    """OUT_DIR/replay_logs, which has to lie outside the data being read."""
    folder = publishing.logs_folder(out_dir)
    publishing.require_outside(folder, [Path(source).expanduser()])
    return folder


@contextlib.contextmanager
def earlier_work(
    folder: Path, source: str, recipe: Mapping[str, Any]
) -> Iterator[dict[int, dict[str, Any]]]:
    """The settings of each suffix that the same import finished before. Others wait meanwhile."""
    _settings_of_same_import(folder, source, recipe)  # Leave no lock in someone else's folder.
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".import.lock"):
        yield _settings_of_same_import(folder, source, recipe)


def report(
    source: Path,
    folder: Path,
    written: Mapping[int, Mapping[str, Any]],
    earlier: Mapping[int, object],
) -> ImportReport:
    if not written:
        raise DatasetError(source, "nothing in it can be imported", "Copy or download it again")
    if others := sorted({*earlier} - {*written}):
        warn(f"{folder} also holds suffixes {others}, from an earlier import. They are kept.")
    without: collections.Counter[str] = collections.Counter()
    for settings in written.values():
        without.update(settings.get("frames_without", {}))
    return ImportReport(
        folder=folder,
        suffixes=tuple(sorted(written)),
        reused=tuple(sorted({*written} & {*earlier})),
        steps=sum(settings["steps"] for settings in written.values()),
        episodes=sum(settings["episodes"] for settings in written.values()),
        frames_without=dict(without),
    )


def _settings_of_same_import(
    folder: Path, source: str, recipe: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    found = {}
    for suffix in sorted(publishing.finished_suffixes(folder)):
        settings = publishing.settings_of(folder, suffix)
        if settings.get("source") != source or "recipe" not in settings:
            raise DatasetError(folder, f"its suffix {suffix} is other data", USE_ANOTHER_FOLDER)
        old = settings["recipe"]
        if changed := [name for name in recipe if old.get(name) != recipe[name]]:
            cause = f"its suffix {suffix} was imported with another {' and '.join(changed)}"
            raise DatasetError(folder, cause, USE_ANOTHER_FOLDER)
        found[suffix] = settings
    return found
