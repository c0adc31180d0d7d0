"""The memory, the cores and the cache folder that this process may use."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

from offline_replay.errors import DatasetError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_ALWAYS_FITS = 32 << 20


def cache_folder() -> Path:
    chosen = os.environ.get("OFFLINE_REPLAY_CACHE") or platformdirs.user_cache_dir("offline_replay")
    return Path(chosen).expanduser().absolute()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> int:
    """Free bytes under the tightest of the machine, the container and `ulimit -v`."""
    return max(0, min(psutil.virtual_memory().available, *_cgroup_room(), _address_room()))


def require_memory(needed: int, path: object, remedy: str) -> None:
    if needed > _ALWAYS_FITS and needed > (available := available_memory()):
        cause = f"it needs {format_bytes(needed)} of memory and {format_bytes(available)} is free"
        raise DatasetError(path, cause, remedy)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def _address_room() -> int:
    if sys.platform == "linux":
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            return int(limit - psutil.Process().memory_info().vms)
    return sys.maxsize


def _cgroup_room() -> Iterator[int]:
    """The room under each limit from our own cgroup up, as SLURM and Docker set them."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, own = line.split(":", 2)
        if not controllers:
            root, names = _CGROUP_ROOT, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        relative = Path(own.lstrip("/"))
        for folder in (root / part for part in (relative, *relative.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in names)
            except (OSError, ValueError):  # no such level, or "max"
                continue
            yield limit - used + _page_cache(folder)


def _page_cache(cgroup: Path) -> int:
    """Cached files count as used, but the kernel gives them up on demand."""
    try:
        stats = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    kinds = ("active_file", "inactive_file")
    return sum(int(stats.get(f"total_{kind}", stats.get(kind, 0))) for kind in kinds)
