"""Makes written files appear whole or not at all."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from offline_replay.errors import DatasetError, UsageError
from offline_replay.formats.metadata import parse_metadata
from offline_replay.system.atomic import atomically

_OF_A_SUFFIX = re.compile(r".*_ckpt\.(\d+)(?:\.gz|\.json|\.npy)?")
_MARKER = ".unfinished_ckpt."
_PART = ".part-"

FileWriter = Callable[[IO[bytes]], object]


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """The absolute path of a folder to write in."""
    if "://" in str(folder):
        raise UsageError(f"{folder} is a URL. Write to a local folder, then copy it there.")
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise DatasetError(path, "it is a file, not a folder", "Name a folder to write in")
    return path


def logs_folder(run: str | os.PathLike[str]) -> Path:
    """Where a run's files go."""
    path = local_folder(run)
    return path if path.name == "replay_logs" else path / "replay_logs"


def require_outside(target: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if source.is_dir() and target.resolve().is_relative_to(source.resolve()):
            cause = f"it lies in {source}, which is being read"
            raise DatasetError(target, cause, "Write to a folder outside it")


def settings_of(folder: Path, suffix: int) -> dict[str, Any]:
    """The settings that our writer kept with a suffix. Empty for another writer's."""
    path = folder / f"metadata_ckpt.{suffix}.json"
    return parse_metadata(path.read_bytes(), path).settings if path.exists() else {}


def finished_suffixes(folder: Path) -> set[int]:
    names = os.listdir(folder) if folder.is_dir() else []
    found = {int(match[1]) for name in names if (match := _OF_A_SUFFIX.fullmatch(name))}
    return {suffix for suffix in found if f"{_MARKER}{suffix}" not in names}


def require_free(folder: Path, suffix: int) -> None:
    if suffix in finished_suffixes(folder):
        raise DatasetError(
            folder,
            f"it already holds suffix {suffix}, and a suffix is never overwritten",
            "Write to another folder or another suffix",
        )


def publish_suffix(folder: Path, suffix: int | None, files: Mapping[str, FileWriter]) -> int:
    """Writes `files`, whose names hold {} for the suffix, in order. None takes the next suffix."""
    with _alone_in(folder):
        if suffix is None:
            suffix = max(finished_suffixes(folder), default=-1) + 1
        require_free(folder, suffix)
        marker = folder / f"{_MARKER}{suffix}"
        marker.touch()
        try:
            for name, write in files.items():
                write_file(folder / name.format(suffix), write)
        except BaseException:
            _remove_unfinished(folder)
            raise
        marker.unlink()
    return suffix


def withdraw_suffix(folder: Path, suffix: int) -> None:
    """Removes a suffix that we wrote, hiding it from readers first."""
    with _alone_in(folder):
        (folder / f"{_MARKER}{suffix}").touch()
        _remove_unfinished(folder)


def holding(data: bytes) -> FileWriter:
    return lambda file: file.write(data)


def write_file(path: Path, write: FileWriter) -> None:
    with atomically(path, path.with_name(_PART + path.name)) as partial, partial.open("wb") as file:
        write(file)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with filelock.FileLock(folder / ".writer.lock"):
        _remove_unfinished(folder)  # Under the lock, a marker can only be a dead writer's.
        yield


def _remove_unfinished(folder: Path) -> None:
    for marker in list(folder.glob(f"{_MARKER}*")):
        for path in list(folder.iterdir()):
            match = _OF_A_SUFFIX.fullmatch(path.name)
            if match and path != marker and marker.name == f"{_MARKER}{match[1]}":
                path.unlink()
        marker.unlink()
