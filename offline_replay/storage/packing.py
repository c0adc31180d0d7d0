"""Turns an observation file into a packed file, in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import zstandard
from zlib_ng import zlib_ng

from offline_replay.formats.location import Location
from offline_replay.formats.npy import Array, NpyReader
from offline_replay.storage import dictionaries
from offline_replay.storage.packed_file import PREAMBLE, Description, checksum_seed, write_section

SIZE_LIMIT = 1.25  # times the source file

# A state and its successor always span exactly two blocks of four frames. Larger blocks
# compress better and decode slower, so they are used only to keep to the size limit.
_MAX_BLOCK_GROWTH = 8
_MIN_BLOCK_ROWS = 4
_MIN_BLOCK_BYTES = 2048
_MAX_BLOCK_BYTES = 1 << 20
_CHUNK_BYTES = 4 << 20
_TRAINING_BYTES = 96 << 20  # the dictionary learns from this much of the file's start
_SMALL_SOURCE_BYTES = 32_000  # below this, neither a dictionary nor a second try pays
_TRIAL_SOURCE_BYTES = 4 << 20  # enough of the source to judge the size by


def write_packed(
    source: Location,
    file: BinaryIO,
    on_progress: Callable[[float], object],
    neighbours: Iterable[bytes] = (),
) -> None:
    """Fills `file`, and reports the fraction done. `neighbours` are dictionaries to try."""
    stamp, size, growth = source.stamp(), source.size(), 1
    while True:
        file.seek(0)
        file.truncate()
        with NpyReader(source) as reader:
            packer = _Packer(reader, file, growth, size)
            may_retry = growth < _MAX_BLOCK_GROWTH and not packer.source_is_small
            for fraction in packer.write_blocks(neighbours):
                on_progress(fraction)
                if may_retry and packer.is_too_large(_TRIAL_SOURCE_BYTES):
                    break
            else:
                packer.write_tail(stamp)
                if not (may_retry and packer.is_too_large()):
                    return
        growth, neighbours = growth * (1 if packer.shares_dictionary else 2), ()


class _Packer:
    def __init__(self, reader: NpyReader, file: BinaryIO, growth: int, size: int | None) -> None:
        self._reader, self._file, self._header = reader, file, reader.header
        row_bytes = self._header.row_bytes
        rows = growth * max(_MIN_BLOCK_ROWS, _MIN_BLOCK_BYTES // row_bytes)
        self._block_rows = max(1, min(rows, _MAX_BLOCK_BYTES // row_bytes))
        self._block_bytes = self._block_rows * row_bytes
        self.source_is_small = size is not None and size < _SMALL_SOURCE_BYTES
        self._dictionary_bytes = min(dictionaries.MAX_BYTES, size or dictionaries.MAX_BYTES)
        self._dictionary, self.shares_dictionary = b"", False
        self._sizes = [np.array([len(PREAMBLE)])]
        self._blanks = [np.zeros(0, bool)]

    def is_too_large(self, after: int = 0) -> bool:
        read = self._reader.source_bytes_read
        index_bytes = 8 * sum(map(len, self._sizes)) if after else 0
        return read > after and self._file.tell() + index_bytes > SIZE_LIMIT * read

    def write_blocks(self, neighbours: Iterable[bytes]) -> Iterator[float]:
        chunks = self._chunks()
        first_chunks = list(itertools.islice(chunks, _TRAINING_BYTES // _CHUNK_BYTES))
        self._choose_dictionary(first_chunks, neighbours)
        compressor = dictionaries.make_compressor(self._dictionary, self._block_bytes)
        self._file.write(PREAMBLE)
        rows = 0
        while (chunk := first_chunks.pop(0) if first_chunks else next(chunks, None)) is not None:
            self._write_chunk(compressor, chunk, first_block=rows // self._block_rows)
            rows += len(chunk)
            yield rows / self._header.rows

    def write_tail(self, stamp: str) -> None:
        file = self._file
        dictionary = write_section(file, self._dictionary)
        blanks = write_section(file, np.packbits(np.concatenate(self._blanks)).tobytes())
        file.write(bytes(-file.tell() % 8))
        index_offset = file.tell()
        file.write(np.concatenate(self._sizes).cumsum().astype("<u8").data)
        source, header = self._reader.location.identity(), self._header
        shape, dtype = list(header.shape), header.dtype.str
        Description(
            source, stamp, shape, dtype, self._block_rows, dictionary, blanks, index_offset
        ).write(file)

    def _chunks(self) -> Iterator[Array]:
        """Whole blocks, as rows of bytes."""
        rows = max(1, _CHUNK_BYTES // self._block_bytes) * self._block_rows
        while len(chunk := self._reader.read_rows(rows)):
            yield chunk.reshape(len(chunk), -1).view(np.uint8)

    def _choose_dictionary(self, chunks: list[Array], neighbours: Iterable[bytes]) -> None:
        rows = self._block_rows
        blocks = [c[start : start + rows] for c in chunks for start in range(0, len(c), rows)]
        if blocks and not self.source_is_small:
            shared = dictionaries.find_shareable(blocks, self._dictionary_bytes, neighbours)
            self.shares_dictionary = shared is not None
            self._dictionary = shared or dictionaries.train(blocks, self._dictionary_bytes)

    def _write_chunk(
        self, compressor: zstandard.ZstdCompressor, chunk: Array, first_block: int
    ) -> None:
        rows = self._block_rows
        # One call for the chunk, so that packing threads seldom need the GIL.
        frames = compressor.multi_compress_to_buffer(
            [chunk[start : start + rows].data for start in range(0, len(chunk), rows)]
        )
        blocks = []
        for number in range(len(frames)):
            frame = frames[number].tobytes()
            checksum = zlib_ng.adler32(frame, checksum_seed(first_block + number))
            blocks.append(checksum.to_bytes(4, "little") + frame)
        self._file.write(b"".join(blocks))
        self._sizes.append(np.fromiter(map(len, blocks), np.int64))
        self._blanks.append(find_blanks(chunk))


def find_blanks(frames: Array) -> Array:
    """Which frames are all zero."""
    content = frames.reshape(len(frames), -1).view(np.uint8)
    # A sparse look rules out nearly every real frame.
    blank: Array = content[:, :: 1 + content.shape[1] // 23].max(axis=1) == 0
    blank[blank] = ~content[blank].any(axis=1)
    return blank
