"""Reads one checkpoint into plain arrays, as Dopamine's `load` does."""

import dataclasses
from collections.abc import Sequence

from offline_replay.dataset.checkpoint import Checkpoint, build_checkpoint, narrowed
from offline_replay.dataset.identity import checksum_of_array, identity_of
from offline_replay.formats.checkpoint_content import read_content
from offline_replay.formats.discovery import dopamine_files
from offline_replay.formats.layouts.layout import (
    CORE_COLUMNS,
)
from offline_replay.formats.layouts.registry import open_rows
from offline_replay.formats.location import Location
from offline_replay.storage.frames import USE_PACKED, MemoryFrames
from offline_replay.system.arrays import Array


def read_whole_checkpoint(
    folder: Location, suffix: int | str, extras: Sequence[str]
) -> tuple[Checkpoint, dict[str, Array], set[int]]:
    """The checkpoint, its arrays exactly as stored, and its episode_end_indices."""
    files = dopamine_files(folder, str(suffix), [*CORE_COLUMNS, *extras])
    content = read_content(files)
    with open_rows(files.columns["observation"]) as reader:
        observations = reader.read_all(USE_PACKED)
    checkpoint = build_checkpoint(
        content, MemoryFrames(reader.location, reader.header, observations)
    )
    # Taken now, because the caller may write into the arrays.
    written = {n: narrowed(c[: checkpoint.ring.filled]) for n, c in content.columns.items()}
    identity = identity_of(checkpoint.schema, written, checksum_of_array(observations))
    checkpoint = dataclasses.replace(checkpoint, known_identity=identity)
    arrays = {"observation": observations, **content.columns}
    return checkpoint, {name: arrays[name] for name in files.columns}, content.episode_ends or set()
