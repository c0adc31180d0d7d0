"""Tells one checkpoint's content from another's, however and wherever its files are kept.

Saved runs and standalone files hold these digests, so they must never change.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from offline_replay.dataset.narrowing import narrowed
from offline_replay.formats.layouts.registry import open_rows
from offline_replay.formats.location import Location
from offline_replay.formats.npy import NpyReader
from offline_replay.formats.rows import Header
from offline_replay.system.arrays import Array

# Only a local gzip gives the checksum of all frames for free. Any other copy has to be read, so
# of a large file only the first frames count. Every action and reward always does.
_WHOLE_BYTES = 256 << 20
_SAMPLE_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """Worked out when it is first asked for, by `str`."""

    schema: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
    columns: Mapping[str, Array]  # narrowed or not
    filled: int  # the rows that count
    frames: Location | Array | None

    def __str__(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        checksum = None
        if isinstance(self.frames, Location):
            checksum = _checksum_of_file(self.frames)
        elif self.frames is not None:
            rows = _rows_that_count(Header(self.frames.shape, self.frames.dtype))
            checksum = zlib_ng.crc32(_as_bytes(self.frames[:rows]))
        digest = hashlib.sha256(f"{checksum}".encode())
        for name, (shape, dtype) in sorted(self.schema.items()):
            digest.update(ascii((name, shape, dtype.str)).encode())
            if name in self.columns:
                written = narrowed(self.columns[name][: self.filled])
                digest.update(ascii((len(written), written.dtype.str)).encode())
                digest.update(_as_bytes(written))
        return digest.hexdigest()[:32]


def _checksum_of_file(source: Location) -> int:
    with open_rows(source) as reader:
        header, checksum = reader.header, 0
        rows, step = _rows_that_count(header), max(1, _SAMPLE_BYTES // header.row_bytes)
        recorded = reader.recorded_checksum() if isinstance(reader, NpyReader) else None
        if recorded is not None and rows == header.rows:
            return recorded
        for _ in range(0, rows, step):
            checksum = zlib_ng.crc32(_as_bytes(reader.read_rows(step)), checksum)
    return checksum


def _rows_that_count(header: Header) -> int:
    is_small = header.nbytes <= _WHOLE_BYTES
    return header.rows if is_small else max(1, _SAMPLE_BYTES // header.row_bytes)


def _as_bytes(rows: Array) -> memoryview:
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
