"""Keeps compiled loops between processes, for exactly the source that they were compiled from.

Numba alone looks only at the date of a loop's own file, so it misses a change to a function
or a constant that the loop takes from another.
"""

import contextlib
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from numba.core import caching, config

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (offline_replay[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class LoopCache(caching.FunctionCache):
    """A folder that is full, read-only or damaged costs a compilation, and nothing else."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._name, self._digest = self._impl.filename_base, _digest(function.__code__.co_filename)
        # In the names, because Numba writes an index before the code that it points to.
        name = f"{self._name}.{self._digest}"
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, name, self._digest)

    def load_overload(self, *arguments: Any) -> Any:
        with contextlib.suppress(Exception):  # unpickling a damaged file can raise anything
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            for file in Path(self.cache_path).glob(f"{self._name}.*"):
                if self._digest[:-1] not in file.name:
                    file.unlink()
            super().save_overload(*arguments)


@functools.cache
def _digest(module_file: str) -> str:
    """Of a module and all that it imports of ours. The last digit tells bounds checks apart."""
    files, digest = [Path(module_file)], hashlib.sha256()
    for file in files:
        digest.update(source := file.read_bytes())
        for module, names in _IMPORT.findall(source.decode()):
            for name in (module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))):
                imported = _ROOT / f"{name.replace('.', '/')}.py"
                files += [imported] if imported not in files and imported.is_file() else []
    return f"{digest.hexdigest()[:16]}{int(bool(config.BOUNDSCHECK))}"
