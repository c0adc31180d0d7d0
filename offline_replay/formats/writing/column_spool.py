"""A column that is compressed as it grows, and becomes a .npy file once its length is known."""

import io
import shutil
import struct
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

_LEVEL = 2  # Level 1 is barely faster on Atari frames, and its files are much larger.
_CHUNK_BYTES = 1 << 18
_EPISODE_BYTES_IN_MEMORY = 4 << 20
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # no name or time: same data, same bytes


class ColumnSpool:
    """Rows of one shape and dtype, held deflated in nameless files that a kill leaves no trace of.

    Rows wait apart until `keep` is called, so that a writer can choose an episode's file after
    it has seen the whole episode. Each kept piece deflates on its own, so pieces simply join.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype
        self._row_bytes = dtype.itemsize * int(np.prod(shape))
        rows_per_chunk = max(1, _CHUNK_BYTES // max(1, self._row_bytes))
        self._chunk = np.empty((rows_per_chunk, *shape), dtype)
        self._filled = 0
        self._compressor = _compressor()
        spooled = tempfile.SpooledTemporaryFile(_EPISODE_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._waiting = _Piece(spooled)
        self._kept = _Piece(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115

    def append(self, row: object) -> None:
        self._chunk[self._filled] = row
        self._filled += 1
        if self._filled == len(self._chunk):
            self._deflate_chunk()

    def extend(self, rows: NDArray[Any]) -> None:
        self._deflate_chunk()
        self._deflate(np.ascontiguousarray(rows, self.dtype))

    def keep(self) -> None:
        """Moves the waiting rows into the file."""
        self._seal_waiting()
        self._waiting.copy_to(self._kept.file)
        self._kept.crc = zlib_ng.crc32_combine(
            self._kept.crc, self._waiting.crc, self._waiting.size
        )
        self._kept.size += self._waiting.size
        self._kept.rows += self._waiting.rows
        self._waiting.clear()

    def drop_waiting(self) -> None:
        self._seal_waiting()
        self._waiting.clear()

    def write_gzip(self, target: IO[bytes], spare_rows: int = 0) -> None:
        """Writes the kept rows and `spare_rows` zero rows as one gzip member, and forgets them."""
        header = npy_header((self._kept.rows + spare_rows, *self.shape), self.dtype)
        spare = bytes(spare_rows * self._row_bytes)
        edges = _compressor()
        target.write(_GZIP_HEADER + edges.compress(header) + edges.flush(zlib_ng.Z_FULL_FLUSH))
        self._kept.copy_to(target)
        target.write(edges.compress(spare) + edges.flush())
        crc = zlib_ng.crc32_combine(zlib_ng.crc32(header), self._kept.crc, self._kept.size)
        size = len(header) + self._kept.size + len(spare)
        target.write(struct.pack("<II", zlib_ng.crc32(spare, crc), size & 0xFFFFFFFF))
        self._kept.clear()

    def close(self) -> None:
        self._waiting.file.close()
        self._kept.file.close()

    def _seal_waiting(self) -> None:
        self._deflate_chunk()
        self._waiting.file.write(self._compressor.flush(zlib_ng.Z_FULL_FLUSH))

    def _deflate_chunk(self) -> None:
        filled, self._filled = self._filled, 0
        if filled:
            self._deflate(self._chunk[:filled])

    def _deflate(self, rows: NDArray[Any]) -> None:
        data = rows.reshape(-1).view(np.uint8).data
        self._waiting.file.write(self._compressor.compress(data))
        self._waiting.crc = zlib_ng.crc32(data, self._waiting.crc)
        self._waiting.size += rows.nbytes
        self._waiting.rows += len(rows)


class _Piece:
    """Deflated bytes, with the checksum, size and row count of what they hold."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.crc = self.size = self.rows = 0

    def copy_to(self, target: IO[bytes]) -> None:
        self.file.seek(0)
        shutil.copyfileobj(self.file, target)

    def clear(self) -> None:
        self.file.seek(0)
        self.file.truncate()
        self.crc = self.size = self.rows = 0


def npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _compressor() -> Any:
    return zlib_ng.compressobj(_LEVEL, zlib_ng.DEFLATED, -zlib_ng.MAX_WBITS)
