"""Lists the cache's files, and deletes those that are of no more use."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from offline_replay.errors import CacheError, DatasetError, MissingFileError, UsageError
from offline_replay.formats.location import Location
from offline_replay.storage import cache
from offline_replay.storage.packed_file import READABLE_VERSIONS, VERSION, PackedFile
from offline_replay.system.progress import progress_bar
from offline_replay.system.resources import cache_folder

# The cache may be a folder that holds other things too. No other name is ever touched.
_OURS = re.compile(r"(?P<stem>[0-9a-f]{32}-v(?P<version>[0-9]+))(\.packed|\.lock|\.\w+\.partial)")
_USELESS = ("out of date", "damaged", "orphaned", "leftover")
_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Entry:
    path: Path
    state: str
    size: int
    modified: float
    source: str | None = None


def list_cache() -> list[Entry]:
    """Packed files and unfinished ones, by source. Quick, because blocks are not checked."""
    entries = []
    for path in _our_files():
        with contextlib.suppress(FileNotFoundError):  # finished or pruned meanwhile
            if path.suffix != cache.LOCK:
                entries.append(_describe(path, check_blocks=False))
    return sorted(entries, key=lambda entry: (entry.source or "", entry.path))


def prune_cache(
    older_than: float | None = None, everything: bool = False, dry_run: bool = False
) -> list[Entry]:
    """Deletes what is useless, and also what was packed over `older_than` days ago."""
    if older_than is not None and not older_than >= 0:
        raise UsageError(f"older_than must be a number of days, not {older_than!r}.")
    newest = -float("inf") if older_than is None else time.time() - older_than * _DAY
    deleted, paths = [], [path for path in _our_files() if path.suffix != cache.LOCK]
    with progress_bar("Checking the cache", len(paths), "file") as bar:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                entry = _describe(path, check_blocks=not everything)
                unwanted = everything or entry.state in _USELESS or entry.modified < newest
                if unwanted and entry.state != "being packed" and (dry_run or _delete(entry)):
                    deleted.append(entry)
            bar.update()
    for path in [] if dry_run else _our_files():
        if path.suffix == cache.LOCK:
            with _holding_lock(path) as held, contextlib.suppress(OSError):
                if held:
                    path.unlink()
    return deleted


def _our_files() -> list[Path]:
    folder = cache_folder()
    try:
        with os.scandir(folder) as entries:
            files = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    except FileNotFoundError:
        return []
    except OSError as error:
        remedy = "Set OFFLINE_REPLAY_CACHE to a folder that you can write"
        raise CacheError(folder, f"it cannot be listed ({error.strerror})", remedy) from None
    return [folder / name for name in sorted(files) if _OURS.fullmatch(name)]


def _describe(path: Path, check_blocks: bool) -> Entry:
    status = path.stat()
    source, version = None, int(_stem(path).rpartition("v")[2])
    if path.suffix == cache.PARTIAL:
        with _holding_lock(path) as held:
            state = "leftover" if held else "being packed"
    elif version not in READABLE_VERSIONS or _is_superseded(path, version):
        state = "out of date" if version < VERSION else "newer format"
    else:
        try:
            packed = PackedFile(path)
            source, state = packed.description.source, _compare_with_source(packed)
            if check_blocks and state not in _USELESS:
                packed.check()
        except CacheError:
            state = "damaged"
        except PermissionError:  # another user's, in a shared cache
            state = "unchecked"
    return Entry(path, state, status.st_size, status.st_mtime, source)


def _is_superseded(path: Path, version: int) -> bool:
    digest = _stem(path).rpartition("-")[0]
    newer = (f"{digest}-v{other}{cache.PACKED}" for other in READABLE_VERSIONS if other > version)
    return any(path.with_name(name).exists() for name in newer)


def _compare_with_source(packed: PackedFile) -> str:
    if not os.path.isabs(packed.description.source):
        return "unchecked"  # looking after the cache should not need a network or credentials
    try:
        stamp = Location(packed.description.source).stamp()
    except DatasetError as error:
        return "orphaned" if isinstance(error, MissingFileError) else "unchecked"
    return "current" if stamp == packed.description.source_stamp else "out of date"


def _delete(entry: Entry) -> bool:
    with _holding_lock(entry.path) as held:
        # It may have been packed anew since it was judged.
        if not held or entry.path.stat().st_mtime != entry.modified:
            return False
        entry.path.unlink()
    return True


@contextlib.contextmanager
def _holding_lock(path: Path) -> Iterator[bool]:
    """Whether the lock that a packer of this file would hold was free."""
    lock = filelock.FileLock(path.with_name(_stem(path) + cache.LOCK))
    try:
        lock.acquire(timeout=0)
    except (filelock.Timeout, PermissionError):
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]
