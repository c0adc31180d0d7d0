"""The folder that an import writes: where it is, who may write there, and what it holds."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from offline_replay.errors import DatasetError, NewerFormatError, require_one_of
from offline_replay.replay.episodes.standalone import (
    require_in_view,
    standalone_path,
    standalone_suffixes,
)
from offline_replay.storage import migrations
from offline_replay.storage.formats import unfinished
from offline_replay.storage.formats.discovery import checkpoints_in, read_metadata
from offline_replay.storage.formats.layouts import known
from offline_replay.storage.formats.layouts.layout import CheckpointFiles
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.metadata import Metadata
from offline_replay.storage.formats.writing import publishing
from offline_replay.storage.standalone_file import StandaloneFile

FORMATS = ("dopamine", "packed")
USE_ANOTHER_FOLDER = "Import into another folder, or remove this one first"
STAGING = ".staging-"


def logs_folder(
    out_dir: str | os.PathLike[str], source: str | os.PathLike[str] | None, format: str = "dopamine"
) -> Path:
    """Returns the folder to write to: OUT_DIR/replay_logs, or OUT_DIR for packed files.

    The folder is refused if it lies inside `source`, or holds data in another format.
    """
    require_one_of("format", format, FORMATS)
    run = publishing.local_folder(out_dir)
    logs = publishing.logs_folder(out_dir)
    folder = logs
    if format == "packed":
        folder = run
    if source is not None:
        publishing.require_outside(folder, [publishing.as_path("source", source)])
    for place in (run, logs):  # Readers would see only one of the two formats.
        if _holds_another_format(place, format):
            cause = f"it holds data in another format than {format}"
            raise DatasetError(place, cause, USE_ANOTHER_FOLDER)
    if format == "packed":
        require_in_view(folder, folder)
    return folder


@contextlib.contextmanager
def taking_over(folder: Path, command: str, parts: Iterable[object]) -> Iterator[None]:
    """Keeps other imports and readers out of a folder, and removes what a killed import left.

    `command` and `parts` say what is being written, as for `unfinished.marking`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".import.lock"):
        publishing.clear_unfinished(folder)
        for staging in list(folder.glob(f"{STAGING}*")):
            shutil.rmtree(staging, ignore_errors=True)
        with unfinished.marking(folder, command, parts):
            yield


def require_sound_files(folder: Path) -> None:
    """Raises a DatasetError if one of the folder's packed files is damaged."""
    for suffix in standalone_suffixes(folder):
        path = standalone_path(folder, suffix)
        try:
            StandaloneFile(Location.parse(path)).check()
        except NewerFormatError:
            raise
        except DatasetError as error:
            remedy = "Delete it, and run this command again"
            raise DatasetError(path, error.cause, remedy) from None


def settings_of_same_import(
    folder: Path, source: str, recipe: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    """Returns each suffix's settings. Raises a DatasetError if another import wrote one."""
    found = {}
    for suffix in publishing.finished_suffixes(folder):
        found[suffix] = publishing.settings_of(folder, suffix)
    for files in _other_than_logs(folder):
        metadata = read_metadata(files) or Metadata()
        found[files.suffix] = metadata.settings
    found = dict(sorted(found.items()))
    for suffix, settings in found.items():
        stored = settings.get("recipe")
        if settings.get("source") != source or not isinstance(stored, dict):
            raise DatasetError(folder, f"its suffix {suffix} is other data", USE_ANOTHER_FOLDER)
        stored = migrations.completed_recipe(stored, recipe)
        changed = [name for name in recipe if stored[name] != recipe[name]]
        if not changed:
            continue
        if "content" in changed:
            how = "from other content"
        elif changed == ["rewards"]:
            how = f"with --rewards={stored['rewards']}"
        else:
            how = f"with another {' and '.join(changed)}"
        raise DatasetError(folder, f"its suffix {suffix} was imported {how}", USE_ANOTHER_FOLDER)
    return found


def _holds_another_format(folder: Path, format: str) -> bool:
    if format == "packed":
        return bool(publishing.finished_suffixes(folder))
    return bool(_other_than_logs(folder))


def _other_than_logs(folder: Path) -> list[CheckpointFiles]:
    if not folder.is_dir():
        return []
    names = [name for name in os.listdir(folder) if not known.DOPAMINE.match(name)]
    return checkpoints_in(Location.parse(folder), names)
