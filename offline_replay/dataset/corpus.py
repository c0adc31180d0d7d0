"""Several checkpoints under one numbering of rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_replay.dataset.checkpoint import Checkpoint, Schema
from offline_replay.dataset.episode_table import EpisodeTable, concatenate
from offline_replay.errors import DatasetError, warn
from offline_replay.system.arrays import Array

if TYPE_CHECKING:
    from offline_replay.storage.frame_store import FrameStore


class Corpus:
    """An *index* is a row's slot plus the row counts of the files before its own."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        self.checkpoints = tuple(checkpoints)
        self.schema = _common_schema(self.checkpoints)
        self.rows = np.array([checkpoint.rows for checkpoint in checkpoints], np.int64)
        self.bases = np.concatenate([[0], self.rows.cumsum()])
        self.oldest = np.array([checkpoint.ring.oldest for checkpoint in checkpoints], np.int64)
        self.wrapped = np.array([checkpoint.ring.wrapped for checkpoint in checkpoints])
        self.index_dtype = np.int32 if self.bases[-1] <= 1 << 31 else np.int64
        self._joined: dict[str, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.checkpoints,)

    def all_episodes(self) -> EpisodeTable:
        tables = [checkpoint.episodes for checkpoint in self.checkpoints]
        files = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        return dataclasses.replace(concatenate(tables), file=files)

    def episode_end_indices(self) -> Array:
        table = self.all_episodes()
        table = table[table.has_end]
        slots = (table.start + table.length - 1 + self.oldest[table.file]) % self.rows[table.file]
        indices: Array = self.bases[table.file] + slots
        return indices

    def indices(self, file: int, start: int, length: int) -> Array:
        """Those of `length` rows of one file, from time `start` on."""
        slots = self.checkpoints[file].ring.slot(np.arange(start, start + length))
        indices: Array = self.bases[file] + slots
        return indices

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """The file and the time of each index. Those out of range get times out of range."""
        files = (self.bases.searchsorted(indices, "right") - 1).clip(0, len(self.rows) - 1)
        slots, rows = indices - self.bases[files], self.rows[files]
        inside = (slots >= 0) & (slots < rows)
        return files, np.where(inside, (slots - self.oldest[files]) % rows, -1)

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self.schema:
                lacking = next(c for c in self.checkpoints if name not in c.schema)
                raise lacking.files.missing(name)

    def column(self, name: str) -> Array:
        """A small column of all files, by index, in a dtype that may be narrower than stored."""
        if name not in self._joined:
            self.require(name)
            parts = [checkpoint.columns[name] for checkpoint in self.checkpoints]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            for checkpoint, base in zip(self.checkpoints, self.bases, strict=False):
                if checkpoint.columns[name].dtype == joined.dtype:  # hold each row only once
                    checkpoint.columns[name] = joined[base : base + checkpoint.rows]
            self._joined[name] = joined
        return self._joined[name]

    def take(self, name: str, indices: Array) -> Array:
        return self.column(name).take(indices, axis=0).astype(self.schema[name][1], copy=False)

    def frames_of(self, files: Sequence[int]) -> FrameStore:
        """The frame store, once these files are known to have frames."""
        for checkpoint in (self.checkpoints[file] for file in files):
            if checkpoint.frames is None:
                raise checkpoint.files.missing("observation")
        return self._frames

    @functools.cached_property
    def _frames(self) -> FrameStore:
        # Imported late: Numba takes half a second to load, and listing episodes needs none.
        from offline_replay.storage.frame_store import FrameStore

        return FrameStore([checkpoint.frames for checkpoint in self.checkpoints], self.bases)


def _common_schema(checkpoints: Sequence[Checkpoint]) -> Schema:
    schema: Schema = {}
    origin: dict[str, Checkpoint] = {}
    for checkpoint in checkpoints:
        for name, (shape, dtype) in checkpoint.schema.items():
            known_shape, known_dtype = schema.setdefault(name, (shape, dtype))
            first = origin.setdefault(name, checkpoint)
            if shape != known_shape or (name == "observation" and dtype != known_dtype):
                raise DatasetError(
                    checkpoint.files.columns[name],
                    f"its rows are {dtype} {shape}, but those of {first.files.columns[name]} "
                    f"are {known_dtype} {known_shape}",
                    "Open the two as separate datasets",
                )
            schema[name] = (shape, np.promote_types(dtype, known_dtype))
    for name in [name for name in schema if name != "observation"]:
        if lacking := next((c for c in checkpoints if name not in c.schema), None):
            warn(f"{lacking.files} has no {name} column, so the whole dataset goes without it.")
            del schema[name]
    return schema
