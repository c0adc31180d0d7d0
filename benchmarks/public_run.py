"""Builds a run of any size from recorded episodes, laid out as the public dataset's runs are.

Compressing 353 GB afresh would take hours. Each episode is deflated once, at Dopamine's
level, and the pieces are joined in shuffled order into one ordinary gzip a checkpoint.
"""

from __future__ import annotations

import gzip
import io
import struct
import zlib
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from offline_replay import Dataset
from offline_replay.system.progress import progress_bar

_PADDING = 3
_GZIP_HEADER, _LAST_BLOCK = b"\x1f\x8b\x08\0\0\0\0\0\x02\xff", b"\x03\0"

Piece = tuple[bytes, int, int]  # deflated bytes, and the CRC and size of their content


class Pool:
    """Padded episodes, one after another. Checkpoints are lists of rows of the pool."""

    def __init__(self, dataset: Dataset) -> None:
        episodes = [episode for episode in dataset.episodes if episode.terminated]
        parts = {
            "observation": [e.observations for e in episodes],
            "action": [e.actions for e in episodes],
            "reward": [e.rewards for e in episodes],
            "terminal": [(np.arange(len(e)) == len(e) - 1).astype(np.uint8) for e in episodes],
        }
        self.columns = {
            name: np.concatenate(
                [np.pad(a, [(_PADDING, 0)] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
            )
            for name, arrays in parts.items()
        }
        self._ends = np.flatnonzero(self.columns["terminal"]) + 1
        self._pieces: dict[tuple[int, int], Piece] = {}

    def write_run(self, folder: Path, suffixes: int, rows: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        episodes = np.split(np.arange(self._ends[-1]), self._ends[:-1])
        folder.mkdir(parents=True, exist_ok=True)
        stream = np.array([5])  # stands for the uninitialised last slot of suffix 0
        with progress_bar(f"Writing {folder}", suffixes, "file") as bar:
            for suffix in range(suffixes):
                while len(stream) < rows:
                    stream = np.concatenate(
                        [stream, *(episodes[e] for e in rng.permutation(len(episodes)))]
                    )
                self._write_checkpoint(folder, suffix, np.roll(stream[:rows], -1))
                stream = stream[rows:]
                bar.update()

    def _write_checkpoint(self, folder: Path, suffix: int, rows: np.ndarray) -> None:
        count = (suffix + 1) * len(rows) - 1
        small = {f"$store$_{n}": c[rows] for n, c in self.columns.items() if n != "observation"}
        small |= {"add_count": count, "invalid_range": (count + np.arange(-1, 4)) % len(rows)}
        for name, array in small.items():
            with gzip.open(folder / f"{name}_ckpt.{suffix}.gz", "wb", compresslevel=6) as file:
                np.save(file, array)

        header = io.BytesIO()
        layout = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), 84, 84)}
        np.lib.format.write_array_header_1_0(header, layout)
        cuts = np.flatnonzero((np.diff(rows) != 1) | np.isin(rows[1:], self._ends)) + 1
        spans = [(int(span[0]), int(span[-1]) + 1) for span in np.split(rows, cuts)]
        crc = size = 0
        with (folder / f"$store$_observation_ckpt.{suffix}.gz").open("wb") as file:
            file.write(_GZIP_HEADER)
            for data, piece_crc, piece_size in [
                _deflate(header.getvalue()),
                *map(self._piece, spans),
            ]:
                file.write(data)
                crc, size = zlib_ng.crc32_combine(crc, piece_crc, piece_size), size + piece_size
            file.write(_LAST_BLOCK + struct.pack("<II", crc, size % 2**32))

    def _piece(self, span: tuple[int, int]) -> Piece:
        if span not in self._pieces:
            self._pieces[span] = _deflate(self.columns["observation"][slice(*span)].tobytes())
        return self._pieces[span]


def _deflate(content: bytes) -> Piece:
    deflater = zlib.compressobj(9, wbits=-15)
    data = deflater.compress(content) + deflater.flush(zlib.Z_SYNC_FLUSH)
    return data, zlib.crc32(content), len(content)
