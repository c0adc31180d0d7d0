"""Turns an observation file into a packed file, in bounded memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from zlib_ng import zlib_ng

from offline_replay.errors import DatasetError
from offline_replay.storage import zstd_encoder
from offline_replay.storage.formats.layouts.registry import open_rows, read_header
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.rows import Header, RowReader
from offline_replay.storage.packed_file import (
    PATCHABLE_ROW_BYTES,
    PATCHES,
    PREAMBLE,
    VERSION,
    ZSTD,
    PackedDescription,
    PackedFile,
    checksum_seed,
    write_section,
)
from offline_replay.system.arrays import Array

# Times the source file. Patches that miss the goal may take more, as zstd decodes far slower.
SIZE_GOAL = 1.0
SIZE_LIMITS = {PATCHES: 2.0, ZSTD: 1.25}

# Rows a block and scenes. Each pair packs smaller than the one before, at a price: more scenes
# take memory and time to pack, and longer blocks decode slower.
_PATCH_FORMS = ((8, 64), (8, 256), (32, 256))
# Nearly every frame of a busy game starts from a scene. So a long block saves little there, and
# more scenes make its patches both smaller and quicker to decode.
_BUSY_FORMS = ((4, 256), (8, 256), (32, 256))
_BUSY_SHARES = (1 / 25, 1 / 4)  # of the raw size, that the gzip of such frames takes
# Larger blocks compress better and decode slower, so they are used only to keep to the limit.
_ZSTD_GROWTH = (1, 2, 4, 8)
_MIN_ZSTD_ROWS = 4  # a state and its successor then span exactly two blocks
_MIN_BLOCK_BYTES = 2048
_MAX_BLOCK_BYTES = 1 << 20
_MAX_PATCHED_FRACTION = 1 / 4  # of the frames; a source that is not gzipped sets no useful limit
_CHUNK_BYTES = 4 << 20
_TRAINING_BYTES = 96 << 20  # dictionaries are trained and judged on this much of the file's start
_SHARING_TOLERANCE = 1.1  # times the size that a dictionary of the file's own gives
_SMALL_SOURCE_BYTES = 32_000  # below this, neither a dictionary nor a second try pays
_GOAL_SOURCE_BYTES = 256_000  # below this, the dictionary alone may miss the goal
_TRIAL_SOURCE_BYTES = 4 << 20  # enough of the source to judge the size by
_NEIGHBOURS = 64  # earlier suffixes whose dictionaries are looked at
_DICTIONARIES_TRIED = 8


class _Form(NamedTuple):
    """One way to pack a file, and the size that it may take, as a multiple of the source's."""

    codec: str
    block_rows: int
    size_limit: float
    most_scenes: int = 0


class _BlockEncoder(Protocol):
    def encode(self, chunk: Array) -> list[bytes]:
        """The blocks of `chunk`, which is rows of bytes."""

    def dictionary(self) -> bytes:
        """What decodes all the blocks so far."""


def write_packed(
    source: Location,
    file: BinaryIO,
    on_progress: Callable[[float], object],
    neighbours: Callable[[str, int], Iterable[bytes]],
    names_source: bool = True,
) -> None:
    """Fills `file` in the fastest form that keeps to its size limit, or else in the last.

    Reports the fraction done. `neighbours` gives dictionaries to try, for a codec and row size.
    The cache needs the source's path and stamp in the file; a copy to hand on must not have them.
    """
    origin = ("", "")
    if names_source:
        origin = (source.identity(), source.stamp())
    size = source.size()
    header = read_header(source)
    forms = _forms(header, size)
    furthest = 0.0
    for form in forms:
        may_retry = form is not forms[-1]
        # A form that fails with a shared dictionary is tried again with one of its own.
        for candidates in (neighbours(form.codec, header.row_bytes), ()):
            file.seek(0)
            file.truncate()
            with open_rows(source) as reader:
                packer = _Packer(reader, file, form, size)
                for fraction in packer.write_blocks(candidates):
                    furthest = max(furthest, fraction)
                    on_progress(furthest)
                    if may_retry and packer.has_had_a_fair_trial() and packer.share_of_limit() > 1:
                        break
                else:
                    packer.write_tail(*origin)
                    if not may_retry or packer.share_of_limit() <= 1:
                        return
            if not packer.shares_dictionary:
                break


def _forms(header: Header, source_bytes: int | None) -> list[_Form]:
    """The forms to try, the fastest first."""
    least_rows = max(_MIN_ZSTD_ROWS, _MIN_BLOCK_BYTES // header.row_bytes)
    most_rows = max(1, _MAX_BLOCK_BYTES // header.row_bytes)
    block_rows = sorted({min(growth * least_rows, most_rows) for growth in _ZSTD_GROWTH})
    zstd = [_Form(ZSTD, rows, SIZE_LIMITS[ZSTD]) for rows in block_rows]
    if _is_small(source_bytes) or not header.rows:
        return zstd[:1]
    if header.row_bytes not in PATCHABLE_ROW_BYTES:
        return zstd

    pairs = list(_PATCH_FORMS)
    if source_bytes is not None:
        if source_bytes < _GOAL_SOURCE_BYTES:
            del pairs[1:]
        elif _BUSY_SHARES[0] < source_bytes / header.nbytes < _BUSY_SHARES[1]:
            pairs = list(_BUSY_FORMS)
    patches = [_Form(PATCHES, rows, SIZE_GOAL, scenes) for rows, scenes in pairs]
    patches[-1] = patches[-1]._replace(size_limit=SIZE_LIMITS[PATCHES])
    return patches + zstd


def _is_small(source_bytes: int | None) -> bool:
    return source_bytes is not None and source_bytes < _SMALL_SOURCE_BYTES


class _Packer:
    """Writes one file in one form, and tells on the way how large it is getting."""

    def __init__(self, reader: RowReader, file: BinaryIO, form: _Form, size: int | None) -> None:
        self._reader = reader
        self._file = file
        self._header = reader.header
        self._form = form
        self._codec = form.codec
        self._block_rows = form.block_rows
        self._source_bytes = size
        self.shares_dictionary = False
        self._has_tail = False
        self._rows = 0
        self._sizes = [np.array([len(PREAMBLE)])]
        self._blanks = [np.zeros(0, bool)]

    def has_had_a_fair_trial(self) -> bool:
        frame_bytes = self._rows * self._header.row_bytes
        return (
            frame_bytes > _TRAINING_BYTES and self._reader.source_bytes_read > _TRIAL_SOURCE_BYTES
        )

    def share_of_limit(self) -> float:
        """The size so far, as a multiple of what the frames so far allow."""
        limit = self._form.size_limit * self._reader.source_bytes_read
        if self._codec == PATCHES:
            limit = min(limit, _MAX_PATCHED_FRACTION * self._rows * self._header.row_bytes)
        size = self._file.tell()
        if not self._has_tail:
            size += 8 * (self._rows // self._block_rows)  # the index to come
        return size / max(limit, 1)

    def write_blocks(self, neighbours: Iterable[bytes]) -> Iterator[float]:
        chunks = self._chunks()
        read_ahead = list(itertools.islice(chunks, _TRAINING_BYTES // _CHUNK_BYTES))
        if self._codec == PATCHES:
            self._encoder = self._patch_encoder(read_ahead, neighbours)
        else:
            self._encoder = self._zstd_encoder(read_ahead, neighbours)
        self._file.write(PREAMBLE)
        for chunk in itertools.chain(_emptying(read_ahead), chunks):
            self._write_chunk(chunk)
            yield self._rows / self._header.rows

    def write_tail(self, source: str, stamp: str) -> None:
        file = self._file
        dictionary = write_section(file, self._encoder.dictionary())
        blanks = write_section(file, np.packbits(np.concatenate(self._blanks)).tobytes())
        file.write(bytes(-file.tell() % 8))
        index_offset = file.tell()
        file.write(np.concatenate(self._sizes).cumsum().astype("<u8").data)
        description = PackedDescription(
            source=source,
            source_stamp=stamp,
            shape=list(self._header.shape),
            dtype=self._header.dtype.str,
            block_rows=self._block_rows,
            dictionary=dictionary,
            blanks=blanks,
            index_offset=index_offset,
            codec=self._codec,
            version=VERSION,
        )
        description.write(file)
        self._has_tail = True

    def _chunks(self) -> Iterator[Array]:
        """Whole blocks, as rows of bytes."""
        blocks = max(1, _CHUNK_BYTES // (self._block_rows * self._header.row_bytes))
        while len(chunk := self._reader.read_rows(blocks * self._block_rows)):
            yield chunk.reshape(len(chunk), -1).view(np.uint8)

    def _patch_encoder(self, chunks: list[Array], neighbours: Iterable[bytes]) -> _BlockEncoder:
        # Imported late: Numba takes half a second to load.
        from offline_replay.storage.patch_encoder import encoder_for

        encoder = encoder_for(
            chunks, self._block_rows, self._form.most_scenes, neighbours, _SHARING_TOLERANCE
        )
        self.shares_dictionary = encoder.is_shared
        return encoder

    def _zstd_encoder(self, chunks: list[Array], neighbours: Iterable[bytes]) -> _BlockEncoder:
        rows = self._block_rows
        dictionary = b""
        blocks = [c[start : start + rows] for c in chunks for start in range(0, len(c), rows)]
        if blocks and not _is_small(self._source_bytes):
            size = min(zstd_encoder.MAX_BYTES, self._source_bytes or zstd_encoder.MAX_BYTES)
            shared = zstd_encoder.find_shareable(blocks, size, neighbours, _SHARING_TOLERANCE)
            self.shares_dictionary = shared is not None
            dictionary = shared or zstd_encoder.train(blocks, size)
        return zstd_encoder.ZstdEncoder(dictionary, self._header.row_bytes, rows)

    def _write_chunk(self, chunk: Array) -> None:
        blocks = []
        for number, block in enumerate(self._encoder.encode(chunk), self._rows // self._block_rows):
            checksum = zlib_ng.adler32(block, checksum_seed(number))
            blocks.append(checksum.to_bytes(4, "little") + block)
        self._file.write(b"".join(blocks))
        self._sizes.append(np.fromiter(map(len, blocks), np.int64))
        self._blanks.append(find_blanks(chunk))
        self._rows += len(chunk)


def _emptying(chunks: list[Array]) -> Iterator[Array]:
    """Yields each chunk and lets go of it, so that its memory is freed."""
    while chunks:
        yield chunks.pop(0)


def find_blanks(frames: Array) -> Array:
    """Which frames are all zero."""
    content = frames.reshape(len(frames), -1).view(np.uint8)
    # A sparse look rules out nearly every real frame.
    blank: Array = content[:, :: 1 + content.shape[1] // 23].max(axis=1) == 0
    blank[blank] = ~content[blank].any(axis=1)
    return blank


def earlier_dictionaries(
    open_suffix: Callable[[int], PackedFile], suffix: int, codec: str, row_bytes: int
) -> Iterator[bytes]:
    """Yields the dictionaries of earlier suffixes that were packed alike, the most used first.

    `open_suffix` opens the packed frames of one of the run's suffixes.
    """
    users: dict[int, list[PackedFile]] = {}  # by the dictionary's checksum
    for earlier in range(max(0, suffix - _NEIGHBOURS), suffix):
        with contextlib.suppress(OSError, DatasetError):
            packed = open_suffix(earlier)
            theirs = packed.description
            if theirs.codec == codec and theirs.header.row_bytes == row_bytes:
                users.setdefault(theirs.dictionary[2], []).append(packed)
    # Of those used equally often, the one learnt last comes first: its play is the most recent.
    ranked = sorted(users.values(), key=len)[::-1]
    for packed, *_ in ranked[:_DICTIONARIES_TRIED]:
        with contextlib.suppress(DatasetError):
            content = packed.dictionary()
            if content:
                yield content
