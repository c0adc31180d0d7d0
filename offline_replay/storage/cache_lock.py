"""The lock that a cached file's packer holds, in a cache that several users may share."""

import contextlib
import enum
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK = ".lock"


class Lock(enum.Enum):
    HELD = enum.auto()
    BUSY = enum.auto()
    # Another user's lock file, which we may not open. Work goes on without it: the lock only saves
    # effort, since every packer writes a file of its own and renames it when it is whole.
    FOREIGN = enum.auto()


@contextlib.contextmanager
def trying_lock(path: Path, seconds: float = 0) -> Iterator[Lock]:
    """`path` is the packed file, its lock file or a partial one."""
    lock = filelock.FileLock(path.with_name(path.name.partition(".")[0] + LOCK), mode=0o666)
    try:
        lock.acquire(timeout=seconds)
        outcome = Lock.HELD
    except filelock.Timeout:
        outcome = Lock.BUSY
    except PermissionError:
        outcome = Lock.FOREIGN
    try:
        yield outcome
    finally:
        lock.release()
