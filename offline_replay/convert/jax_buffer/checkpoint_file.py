"""Streams the transitions in checkpoint.msgpack. The pickles in it are passed over, never run."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np
import snappy

from offline_replay.errors import explaining
from offline_replay.system.arrays import Array

_ARRAY_BYTES = 64 << 20
_ENTRIES = 32  # of a list or a map inside one transition
_PLAIN = r"[<>|][biuf][1248]"
# The repr of the structured dtype in which Dopamine keeps a compressed array.
_COMPRESSED = re.compile(
    r"\[\('data', '\|u1', \((\d+),\)\), \('shape', '([<>]i4)', \((\d+),\)\), \('dtype', '\|S\d'\)\]"
)


class Transition(NamedTuple):
    """Both states are stacks, with the newest frame last on the last axis."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    is_terminal: bool


class Step(NamedTuple):
    observation: Array
    action: Array
    reward: Array


class CheckpointFile:
    """Read `transitions()` to its end, and then `waiting` holds what came after."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.overwritten = 0  # transitions that had left the buffer, known once the first is read
        self.waiting: list[Step] = []  # the open episode's last steps, from the accumulator
        self._unpacker = msgpack.Unpacker(
            file,
            max_buffer_size=4 * _ARRAY_BYTES,
            max_array_len=_ENTRIES,
            max_map_len=_ENTRIES,
        )

    @property
    def bytes_read(self) -> int:
        return int(self._unpacker.tell())

    def transitions(self) -> Iterator[Transition]:
        """Oldest first."""
        with self._explaining_failure():
            for part in self._fields("memory", "transition_accumulator"):
                if part == "memory":
                    yield from self._memory()
                else:
                    self._read_accumulator()

    def _memory(self) -> Iterator[Transition]:
        counts = set()
        for field in self._fields("keys", "values"):
            counts.add(count := self._unpacker.read_array_header())
            if len(counts) > 1:
                raise ValueError("its keys and its transitions differ in number")
            if field == "values":
                yield from self._values(count)
                continue
            for number in range(count):
                key = self._unpacker.unpack()
                self.overwritten = self.overwritten if number else int(key)
                if key != self.overwritten + number:
                    raise ValueError("its transitions are not numbered in the order of play")

    def _values(self, count: int) -> Iterator[Transition]:
        encoded, next_state = None, np.empty(0)
        for _ in range(count):
            value = self._unpacker.unpack()
            if not isinstance(value, list) or len(value) != 6:
                raise ValueError("a transition does not have Dopamine's six parts")
            state = next_state if value[0] == encoded else _array(value[0])
            encoded, next_state = value[3], _array(value[3])
            action, reward, is_terminal = (_array(value[part]) for part in (1, 2, 4))
            yield Transition(state, action, reward, next_state, bool(is_terminal))

    def _read_accumulator(self) -> None:
        for _ in self._fields("trajectory"):
            for _ in range(self._unpacker.read_array_header()):
                observation, action, reward, _, _ = map(_array, self._unpacker.unpack())
                self.waiting = [*self.waiting[-1:], Step(observation, action, reward)]

    def _fields(self, *wanted: str) -> Iterator[str]:
        """Stops before the value of each wanted key of a map, and skips the others."""
        missing = list(wanted)
        for _ in range(self._unpacker.read_map_header()):
            if (key := self._unpacker.unpack()) in missing:
                missing.remove(key)
                yield key
            else:
                self._unpacker.skip()
        if missing:
            raise ValueError(f"it has no {missing[0]}")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        cause = "it cannot be read as the replay buffer of a stock JAX agent"
        with explaining(self.path, cause, "Copy it again, or name an earlier checkpoint"):
            try:
                yield
            except msgpack.BufferFull:
                raise ValueError(f"an array is above the limit of {_ARRAY_BYTES:,} bytes") from None


def _array(value: Any) -> Array:
    if isinstance(value, int | float):
        return np.asarray(value)
    shape, dtype, data = value["shape"], value["dtype"], value["data"]
    if match := _COMPRESSED.fullmatch(dtype):
        size, axes = int(match[1]), int(match[3])
        shape = np.frombuffer(data, match[2], axes, size).tolist()
        dtype, data = repr(data[size + 4 * axes :].decode()), data[:size]
    if not re.fullmatch(f"'{_PLAIN}'", dtype):
        raise ValueError(f"an array has the dtype {dtype:.80}, which is not of numbers")
    stored = np.dtype(dtype.strip("'"))
    if not all(type(length) is int and length > 0 for length in shape):
        raise ValueError("an array has no proper shape")
    if (size := math.prod(shape) * stored.itemsize) > _ARRAY_BYTES:
        raise ValueError(f"an array claims {size:,} bytes, and the limit is {_ARRAY_BYTES:,}")
    if match:
        if _claimed_size(data) != size:
            raise ValueError("a compressed state does not have the size of its shape")
        data = snappy.uncompress(data)
    return np.frombuffer(data, stored).reshape(shape).astype(stored.newbyteorder("="), copy=False)


def _claimed_size(compressed: bytes) -> int:
    """Snappy's data begins with its size, seven bits to a byte."""
    size = 0
    for place, byte in enumerate(compressed[:5]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return size
