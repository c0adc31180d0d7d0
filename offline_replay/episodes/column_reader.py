"""One small column of many files, read where each file keeps it, with no joined copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray

from offline_replay.episodes.checkpoint import Checkpoint
from offline_replay.system.arrays import Array
from offline_replay.system.compiled import compiled, pointer, prefetch

# Columns of ColumnReader.places: one row a file. An address of 0 is a file not yet looked at.
ADDRESS, IS_NARROW = range(2)
ALL_READ = -1


class ColumnReader:
    """Compiled loops take `places` and `blank`, and return a file that they found unplaced."""

    def __init__(
        self, checkpoints: Sequence[Checkpoint], bases: Array, name: str, dtype: np.dtype[Any]
    ) -> None:
        self._checkpoints, self._bases, self._name = checkpoints, bases, name
        self.shape, self.dtype = checkpoints[0].schema[name][0], dtype
        self.places = np.zeros((len(checkpoints), 2), np.int64)
        # Numba has no float16. Only rewards are added up, so other columns pass as their bits.
        self._as_bits = self.dtype == "f2" and name != "reward"
        own = "u2" if self._as_bits else "f4" if self.dtype == "f2" else self.dtype
        self.blank = np.zeros(math.prod(self.shape), own)  # one row of zeros
        self._parts: dict[int, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in a copy.
        return ColumnReader, (self._checkpoints, self._bases, self._name, self.dtype)

    def place(self, file: int) -> None:
        """A mapped column is checked on this first use, so opening need not read it."""
        part = self._checkpoints[file].columns[self._name]
        if self._as_bits:
            part = part.astype(self.dtype, copy=False).view(self.blank.dtype)
        is_narrow = part.dtype == np.int8
        part = np.ascontiguousarray(part, None if is_narrow else self.blank.dtype)
        self.places[file, IS_NARROW] = is_narrow
        self.places[file, ADDRESS] = self._parts.setdefault(file, part).ctypes.data

    def take(self, indices: Array) -> Array:
        """The rows at `indices`, of any shape, and zeros at -1."""
        flat = np.ascontiguousarray(indices, np.int64).reshape(-1)
        out = np.zeros((len(flat), len(self.blank)), self.blank.dtype)
        done = 0
        while (stop := _take(self.places, self._bases, flat, out, done))[0] != ALL_READ:
            self.place(stop[0])
            done = stop[1]
        return self.as_stored(out, indices.shape)

    def as_stored(self, rows: Array, leading: tuple[int, ...]) -> Array:
        """Flat rows that a compiled loop filled, in the column's own shape and dtype."""
        rows = rows.view(self.dtype) if self._as_bits else rows
        return rows.reshape(leading + self.shape).astype(self.dtype, copy=False)


@compiled
def read_row(places: Array, file: int, slot: int, out: Array) -> None:
    width = len(out)
    if places[file, IS_NARROW]:
        narrow = carray(pointer(places[file, ADDRESS] + slot * width), width, np.int8)
        for part in range(width):
            out[part] = narrow[part]
    else:
        row = carray(pointer(places[file, ADDRESS] + slot * width * out.itemsize), width, out.dtype)
        for part in range(width):
            out[part] = row[part]


@compiled
def prefetch_row(places: Array, file: int, slot: int, blank: Array) -> None:
    item_bytes = 1 if places[file, IS_NARROW] else blank.itemsize
    prefetch(places[file, ADDRESS] + slot * len(blank) * item_bytes)


@compiled
def _take(places: Array, bases: Array, indices: Array, out: Array, start: int) -> tuple[int, int]:
    file = 0
    for number in range(start, len(indices)):
        index = indices[number]
        if not 0 <= index < bases[-1]:
            continue
        if not bases[file] <= index < bases[file + 1]:
            file = count_up_to(bases, index) - 1
        if places[file, ADDRESS] == 0:
            return file, number
        read_row(places, file, index - bases[file], out[number])
    return ALL_READ, len(indices)


@compiled
def count_up_to(ordered: Array, value: int) -> int:
    """How many of the sorted numbers are at most `value`."""
    low, size = 0, len(ordered) + 1
    while size > 1:
        half = size // 2
        low += half if ordered[low + half - 1] <= value else 0
        size -= half
    return low
