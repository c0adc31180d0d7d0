"""What RL Unplugged's episodes mean, in whichever edition they come, and their order of play."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard

from offline_replay.formats.episode_record import EpisodeRecord
from offline_replay.system.arrays import Array

# Kept in each suffix's settings, so that training can warn of another ROM.
PUBLIC_MARK = {"played_on": "atari-py 0.2.5"}

_PIECE_ROWS = 512


class EpisodesInOrder:
    """Takes episodes in any order, and holds them compressed in a nameless file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._episodes: list[tuple[int, int, bool, dict[str, _Column]]] = []

    def __enter__(self) -> EpisodesInOrder:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._episodes)

    def add(
        self, checkpoint: int, number: int, columns: Mapping[str, Any], terminated: bool
    ) -> None:
        """`number` counts the episodes of a checkpoint from 0."""
        kept = {name: self._keep(values) for name, values in columns.items()}
        self._episodes.append((checkpoint, number, terminated, kept))

    def __iter__(self) -> Iterator[tuple[int, EpisodeRecord]]:
        """Each episode with its checkpoint, in the order in which they were played."""
        for checkpoint, number, terminated, kept in sorted(self._episodes, key=lambda e: e[:2]):
            columns = {name: c if name == "observation" else c[:] for name, c in kept.items()}
            # A checkpoint nearly always begins in the middle of an episode. The logs store
            # time-outs as terminals, so any other end is the checkpoint's edge.
            has_start = checkpoint == 0 or number > 0
            yield checkpoint, EpisodeRecord(columns, terminated, has_start, has_end=terminated)

    def _keep(self, values: Any) -> _Column:
        offsets = [self._file.tell()]
        for start in range(0, len(values), _PIECE_ROWS):
            piece = np.ascontiguousarray(values[start : start + _PIECE_ROWS])
            offsets.append(offsets[-1] + self._file.write(self._compressor.compress(piece.data)))
        return _Column(self._file, offsets, (len(values), *piece.shape[1:]), piece.dtype)


@dataclasses.dataclass(frozen=True, slots=True)
class _Column:
    file: IO[bytes]
    offsets: list[int]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(len(self))
        first, pieces = start // _PIECE_ROWS, []
        for piece in range(first, -(-stop // _PIECE_ROWS)):
            self.file.seek(self.offsets[piece])
            size = self.offsets[piece + 1] - self.offsets[piece]
            pieces.append(zstandard.decompress(self.file.read(size)))
        rows = np.frombuffer(b"".join(pieces), self.dtype).reshape(-1, *self.shape[1:])
        return rows[start - first * _PIECE_ROWS : stop - first * _PIECE_ROWS]
