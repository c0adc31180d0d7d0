"""Frames as patches: the few 8-byte words in which each differs from one already known.

A block is one record for each frame. A record changes the frame before it, or a *scene*,
which is a whole frame kept in the file's dictionary. A block's first record names a scene.

    fills       if the record starts with 0xFF, which no widths are: a count in 1 byte, then for
                each a 2-byte offset in the frame, a 1-byte length, and the byte to repeat there.
                They are written first. Format version 2 has none
    widths      1 byte: 0x80 if a scene is named | (gap bits - 3) << 4 | (word bits - 3)
    scene       1 byte, if named
    counts      of tokens, then of literals: 1 byte each, or 255 and then 2 bytes
    tokens      packed from the lowest bit up, to a whole byte. Each is a gap, then the number
                of a word in the dictionary. It moves on by that many words, from word 0, and
                writes there. If the gap is all ones, it moves on by the number instead, and
                the next token writes over what this one wrote
    literals    each a 2-byte offset in the frame, then the 4 bytes to write there

The dictionary is the number of scenes in 8 bytes, the scenes, and then the words.
"""

import numpy as np
from numba import carray

from offline_replay.system.arrays import Array
from offline_replay.system.compiled import (
    address_of,
    compiled,
    copy,
    load8,
    load16,
    load32,
    load64,
    pointer,
    store32,
    store64,
)

NAMES_SCENE, MIN_BITS, LONG_COUNT, LITERAL_BYTES = 0x80, 3, 255, 6
HAS_FILLS, FILL_BYTES = 0xFF, 4
MAX_GAP_BITS = MIN_BITS + 7


def split_dictionary(content: bytes, row_bytes: int) -> tuple[Array, Array]:
    """Its scenes, as rows of words, and its words."""
    count = int.from_bytes(content[:8], "little")
    if count == 0 or len(content) % 8 or len(content) < 8 + count * row_bytes:
        raise ValueError("the dictionary's size does not match its scenes")
    scenes, words = np.split(np.frombuffer(content, np.int64, offset=8), [count * row_bytes // 8])
    return scenes.reshape(count, -1), words


class PatchDictionary:
    """Laid out for `apply_record`: the number of scenes, room for words, the scenes, the words."""

    def __init__(self, content: bytes, row_bytes: int) -> None:
        scenes, words = split_dictionary(content, row_bytes)
        # A power of two, so that one look at a record's widths bounds all of its tokens.
        room = 1 << (max(len(words), row_bytes // 8) - 1).bit_length()
        spare = np.zeros(room - len(words), np.int64)
        self._memory: Array = np.concatenate([[len(scenes), room], scenes.ravel(), words, spare])
        self.address: int = self._memory.ctypes.data
        self._row_bytes = row_bytes

    def decode(self, block: bytes, max_rows: int) -> bytes:
        padded = np.frombuffer(block + bytes(8), np.uint8)
        frames = np.empty((max_rows, self._row_bytes), np.uint8)
        rows = _decode_block(padded, len(block), frames, self.address)
        if rows < 0:
            raise ValueError("a record is impossible")
        return frames[:rows].tobytes()


@compiled
def _decode_block(block: Array, size: int, frames: Array, dictionary: int) -> int:
    record, end, before = address_of(block), address_of(block) + size, 0
    for row in range(len(frames)):
        frame = address_of(frames[row])
        record = apply_record(record, end, before, frame, frames.shape[1], dictionary)
        before = frame
        if record == 0 or record == end:
            return row + 1 if record else -1
    return -1


@compiled
def apply_record(
    record: int, end: int, before: int, frame: int, row_bytes: int, dictionary: int
) -> int:
    """Writes `frame`, given the frame `before`, which may be the same memory or 0 for none.

    All but `row_bytes` are addresses. Returns that of the next record, or 0 if this one is
    impossible or runs past `end`. It may read up to 8 bytes past `end`.
    """
    first_fill, fills = record + 2, 0
    if record < end and load8(record) == HAS_FILLS:
        fills = load8(record + 1)
        record = first_fill + fills * FILL_BYTES
    if record >= end:
        return 0
    widths, scenes = load8(record), load64(dictionary)
    gap_bits, word_bits = MIN_BITS + (widths >> 4 & 7), MIN_BITS + (widths & 15)
    record += 1
    if widths & NAMES_SCENE:
        before = dictionary + 16 + load8(record) * row_bytes if load8(record) < scenes else 0
        record += 1
    tokens, record = _read_count(record)
    literals, record = _read_count(record)
    first_literal = record + (tokens * (gap_bits + word_bits) + 7 >> 3)
    following: int = first_literal + literals * LITERAL_BYTES
    if before == 0 or following > end or 1 << word_bits > load64(dictionary + 8):
        return 0
    if before != frame:
        copy(frame, before, row_bytes)

    for fill in range(fills):
        address = first_fill + fill * FILL_BYTES
        length = load8(address + 2)
        fill_bytes(frame + min(load16(address), row_bytes - length), length, load8(address + 3))
    words = dictionary + 16 + scenes * row_bytes
    jump, last = (1 << gap_bits) - 1, row_bytes // 8 - 1
    place = bit = 0
    for _ in range(tokens):
        token = load64(record + (bit >> 3)) >> (bit & 7)
        gap, number = token & jump, token >> gap_bits & (1 << word_bits) - 1
        place += number if gap == jump else gap
        store64(frame + 8 * min(place, last), load64(words + 8 * number))
        bit += gap_bits + word_bits
    for literal in range(literals):
        address = first_literal + literal * LITERAL_BYTES
        store32(frame + min(load16(address), row_bytes - 4), load32(address + 2))
    return following


@compiled
def fill_bytes(address: int, length: int, value: int) -> None:
    carray(pointer(address), length, np.uint8).fill(value)


@compiled
def _read_count(address: int) -> tuple[int, int]:
    if load8(address) == LONG_COUNT:
        return load16(address + 1), address + 3
    return load8(address), address + 1
