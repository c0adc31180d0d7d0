"""The compiled loop that finds frames, decodes them and stacks them into a batch."""

from __future__ import annotations

import numpy as np
from numba import carray

from offline_replay.formats.npy import Array
from offline_replay.storage.compiled import call, compiled, copy, pointer, prefetch
from offline_replay.storage.packed_file import SEED_PERIOD

# The table has one row a file. BASE is the index of the file's slot 0, and slots FIRST to
# STOP - 1 are at hand. BLOCK_ROWS is 0 for raw frames, where ADDRESS is that of slot FIRST.
BASE, FIRST, STOP, ADDRESS, BLOCK_ROWS, INDEX_OFFSET, DICTIONARY = range(7)
TABLE_WIDTH = 7

DONE, NOT_AT_HAND, DAMAGED = range(3)
_ADLER_MODULUS = 65_521
_CACHE_LINE = 64


@compiled
def gather(
    table: Array,
    indices: Array,
    out: Array,
    window_stride: int,
    stack_stride: int,
    row_bytes: int,
    item_bytes: int,
    decoder: tuple[int, int],
    scratch: Array,
    block_bytes: int,
    start: int,
    stop: int,
) -> tuple[int, int, int]:
    """Writes the stacks of windows `start` to `stop` - 1 into `out`.

    `indices` is (windows, stacks, frames), with -1 for a frame of zeros. The frames of a
    stack alternate every `item_bytes`. `scratch` holds a zero frame and one block for each
    frame of a stack. Returns the outcome, the window reached, and the file at fault.
    """
    depth = indices.shape[2]
    blank = _address_of(scratch)
    scratch[:row_bytes] = 0
    frames = np.empty(depth, np.int64)
    held = np.full(depth, -1)  # the first index of the block in each part of the scratch
    last_used = np.zeros(depth, np.int64)
    clock = file = 0
    for window in range(start, stop):
        _prefetch_ahead(table, indices, window, stop)
        for stack in range(indices.shape[1]):
            for place in range(depth):
                index = indices[window, stack, place]
                if index < 0:
                    frames[place] = blank
                    continue
                if not table[file, FIRST] <= index - table[file, BASE] < table[file, STOP]:
                    file = _file_of(table, index)
                slot, block_rows = index - table[file, BASE], table[file, BLOCK_ROWS]
                if not table[file, FIRST] <= slot < table[file, STOP]:
                    return NOT_AT_HAND, window, file
                if block_rows == 0:
                    frames[place] = table[file, ADDRESS] + (slot - table[file, FIRST]) * row_bytes
                    continue
                within = slot % block_rows
                part = _part_for(held, last_used, index - within)
                block = blank + row_bytes + part * block_bytes
                if held[part] != index - within:
                    if not _decode(table[file], slot // block_rows, block, row_bytes, decoder):
                        return DAMAGED, window, file
                    held[part] = index - within
                clock += 1
                last_used[part] = clock
                frames[place] = block + within * row_bytes
            target = _address_of(out) + window * window_stride + stack * stack_stride
            _interleave(frames, target, row_bytes, item_bytes)
    return DONE, stop, file


@compiled
def _address_of(array: Array) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@compiled
def _file_of(table: Array, index: int) -> int:
    low, size = 0, len(table)
    while size > 1:
        half = size // 2
        low += half if table[low + half, BASE] <= index else 0
        size -= half
    return low


@compiled
def _part_for(held: Array, last_used: Array, block: int) -> int:
    """The part of the scratch that holds `block`, or else the one used longest ago."""
    oldest = 0
    for part in range(len(held)):
        if held[part] == block:
            return part
        if last_used[part] < last_used[oldest]:
            oldest = part
    return oldest


@compiled
def _prefetch_ahead(table: Array, indices: Array, window: int, stop: int) -> None:
    """Asks for the index entry of the window after next, and the blocks of the next."""
    for ahead in range(window + 1, min(window + 3, stop)):
        index = indices[ahead, 0, 0]
        file = table[_file_of(table, index)]
        slot = index - file[BASE]
        if file[BLOCK_ROWS] == 0 or not 0 <= slot < file[STOP]:
            continue
        entry = file[ADDRESS] + file[INDEX_OFFSET] + 8 * (slot // file[BLOCK_ROWS])
        if ahead == window + 2:
            prefetch(entry)
            continue
        offsets = carray(pointer(entry), 2, np.int64)
        # Clamped first: the index is not checked yet, and a range that overflows never ends.
        for line in range(0, 2 * max(0, min(offsets[1] - offsets[0], 2048)), _CACHE_LINE):
            prefetch(file[ADDRESS] + offsets[0] + line)


@compiled
def _decode(file: Array, block: int, target: int, row_bytes: int, decoder: tuple[int, int]) -> bool:
    offsets = carray(pointer(file[ADDRESS] + file[INDEX_OFFSET] + 8 * block), 2, np.int64)
    start, end = offsets[0], offsets[1]
    if not 0 <= start < end <= file[INDEX_OFFSET] or end - start <= 4:
        return False
    address, size = file[ADDRESS] + start + 4, end - start - 4
    stored = carray(pointer(address - 4), 4, np.uint8)
    checksum = _adler32(carray(pointer(address), size, np.uint8), block % SEED_PERIOD + 1)
    for byte in range(4):
        if stored[byte] != (checksum >> 8 * byte) & 0xFF:
            return False
    wanted = row_bytes * min(file[BLOCK_ROWS], file[STOP] - block * file[BLOCK_ROWS])
    function, context = decoder
    decoded: int = call(function, (context, target, wanted, address, size, file[DICTIONARY]))
    return bool(decoded == wanted)


@compiled
def _adler32(data: Array, seed: int) -> int:
    # As two plain sums, which the compiler vectorises.
    size, total, weighted = len(data), 0, 0
    for position in range(size):
        total += data[position]
        weighted += np.int64(np.uint32(size - position)) * data[position]
    return (seed * size + weighted) % _ADLER_MODULUS << 16 | (seed + total) % _ADLER_MODULUS


@compiled
def _interleave(frames: Array, target: int, row_bytes: int, item_bytes: int) -> None:
    depth = len(frames)
    if depth == 1 or item_bytes == row_bytes:
        for place in range(depth):
            copy(target + place * row_bytes, frames[place], row_bytes)
    elif depth == 4 and item_bytes == 1:  # Atari: one 32-bit store a pixel, which vectorises
        pixels = carray(pointer(target), row_bytes, np.uint32)
        a = carray(pointer(frames[0]), row_bytes, np.uint8)
        b = carray(pointer(frames[1]), row_bytes, np.uint8)
        c = carray(pointer(frames[2]), row_bytes, np.uint8)
        d = carray(pointer(frames[3]), row_bytes, np.uint8)
        for i in range(row_bytes):
            pixels[i] = a[i] | b[i] << 8 | c[i] << 16 | d[i] << 24
    else:
        stacked = carray(pointer(target), (row_bytes // item_bytes, depth, item_bytes), np.uint8)
        for place in range(depth):
            frame = carray(pointer(frames[place]), (len(stacked), item_bytes), np.uint8)
            for byte in range(item_bytes):
                for i in range(len(stacked)):
                    stacked[i, place, byte] = frame[i, byte]
