"""Where packed files live, and making each exactly once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import platformdirs

from offline_replay.errors import CacheError, DatasetError, warn
from offline_replay.formats.location import Location
from offline_replay.progress import progress_bar
from offline_replay.resources import available_memory, core_count
from offline_replay.storage.packed_file import VERSION, PackedFile
from offline_replay.storage.packing import write_packed

PACKED, PARTIAL, LOCK = ".packed", ".partial", ".lock"
_MEMORY_A_WORKER = 250 << 20

OnProgress = Callable[[float], object]


def cache_folder() -> Path:
    chosen = os.environ.get("OFFLINE_REPLAY_CACHE") or platformdirs.user_cache_dir("offline_replay")
    return Path(chosen).expanduser().absolute()


def packed_path(source: Location) -> Path:
    digest = hashlib.sha256(os.fsencode(source.identity())).hexdigest()
    return cache_folder() / f"{digest[:32]}-v{VERSION}{PACKED}"


def open_current(source: Location) -> PackedFile | None:
    """The packed file of `source`, unless it is absent, damaged or out of date."""
    try:
        packed = PackedFile(packed_path(source))
    except (FileNotFoundError, NotADirectoryError, CacheError):
        return None
    except OSError as error:
        raise _cache_failure(source, error) from error
    return packed if packed.description.source_stamp == source.stamp() else None


def ensure_packed(source: Location, on_progress: OnProgress | None = None) -> PackedFile:
    return open_current(source) or _pack(source, on_progress, replacing=None)


def repack(source: Location, damaged: PackedFile) -> PackedFile:
    warn(f"{damaged.path} is damaged. Packing {source} again.")
    return _pack(source, None, replacing=damaged)


def pack_all(
    sources: Sequence[Location], workers: int | None = None, keep_going: bool = False
) -> list[PackedFile | DatasetError]:
    """Packs what needs it, on all cores. With `keep_going`, a bad source gives its error."""
    results: dict[Location, PackedFile | DatasetError] = {}
    fractions = dict.fromkeys(sources, 0.0)
    lock, stopping = threading.Lock(), threading.Event()

    def advance(source: Location, fraction: float) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        with lock:
            bar.update(fraction - fractions[source])
            fractions[source] = fraction

    def attempt(source: Location, may_pack: bool = True) -> None:
        try:
            if may_pack:
                results[source] = ensure_packed(source, lambda done: advance(source, done))
            elif current := open_current(source):
                results[source] = current
        except DatasetError as error:
            if not keep_going or isinstance(error, CacheError):
                raise
            results[source] = error

    for source in fractions:
        attempt(source, may_pack=False)
    if pending := [source for source in fractions if source not in results]:
        workers = workers or max(1, min(core_count(), available_memory() // _MEMORY_A_WORKER))
        bar = progress_bar(f"Packing {len(pending)} checkpoints", len(pending), "file")
        bar.bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
        with bar, ThreadPoolExecutor(workers) as pool:
            try:
                list(pool.map(attempt, pending))
            finally:
                stopping.set()
    return [results[source] for source in sources]


def _pack(
    source: Location, on_progress: OnProgress | None, replacing: PackedFile | None
) -> PackedFile:
    path = packed_path(source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(LOCK)):
            current = open_current(source)  # another process may have packed it meanwhile
            if current and not (replacing and current.version_on_disk == replacing.version_on_disk):
                return current
            with progress_bar(f"Packing {source.name}", 100, "%", show=not on_progress) as bar:
                _write(source, path, on_progress or (lambda f: bar.update(int(100 * f) - bar.n)))
            packed = PackedFile(path)
    except OSError as error:
        raise _cache_failure(source, error) from error
    if packed.description.source_stamp != source.stamp():
        raise DatasetError(source, "it changed while being packed", "Wait until it is written")
    return packed


def _write(source: Location, path: Path, on_progress: OnProgress) -> None:
    partial = path.with_suffix(PARTIAL)  # one name, so a killed packer's leftover is reused
    try:
        with partial.open("wb") as file:
            write_packed(source, file, on_progress)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _cache_failure(source: Location, error: OSError) -> CacheError:
    return CacheError(
        cache_folder(),
        f"the cache cannot hold the packed copy of {source} ({error.strerror or error})",
        "Free some space, or set OFFLINE_REPLAY_CACHE to a folder that you can write",
    )
