"""Reads one checkpoint into plain arrays, as Dopamine's `load` does."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from offline_replay.dataset.checkpoint import Checkpoint, build_checkpoint
from offline_replay.errors import warn
from offline_replay.formats.checkpoint_content import read_content
from offline_replay.formats.discovery import checkpoints_in
from offline_replay.formats.layouts import (
    CORE_COLUMNS,
    CheckpointFiles,
    Layout,
    dopamine_file_name,
    missing_file,
)
from offline_replay.formats.location import Location
from offline_replay.formats.npy import NpyReader
from offline_replay.storage.frames import USE_PACKED, MemoryFrames
from offline_replay.system.arrays import Array

_ENDS = "episode_end_indices"


def read_whole_checkpoint(
    folder: Location, suffix: int | str, extras: Sequence[str]
) -> tuple[Checkpoint, dict[str, Array], set[int]]:
    """The checkpoint, its arrays exactly as stored, and its episode_end_indices."""
    files = _files(folder, str(suffix), [*CORE_COLUMNS, *extras])
    content = read_content(files)
    with NpyReader(files.columns["observation"]) as reader:
        observations = reader.read_all(USE_PACKED)
    checkpoint = build_checkpoint(
        content, MemoryFrames(reader.location, reader.header, observations)
    )
    arrays = {"observation": observations, **content.columns}
    return checkpoint, {name: arrays[name] for name in files.columns}, content.episode_ends or set()


def _files(folder: Location, suffix: str, columns: list[str]) -> CheckpointFiles:
    names = folder.list()
    if names.get("replay_logs"):
        return _files(folder / "replay_logs", suffix, columns)
    found = (f for f in checkpoints_in(folder, names) if f.layout is Layout.DOPAMINE)
    files = next((f for f in found if str(f.suffix) == suffix), None)
    if files is None:  # absent, or with a suffix that is a word
        files = CheckpointFiles(folder, Layout.DOPAMINE, 0, {}, {})
        for name in (*columns, "add_count", "invalid_range", _ENDS):
            if not suffix.isdigit() and dopamine_file_name(name, suffix) in names:
                kind = files.columns if name in columns else files.records
                kind[name] = folder / dopamine_file_name(name, suffix)
    for name in (*columns, "add_count", "invalid_range"):
        if name not in files.columns | files.records:
            raise missing_file(folder / dopamine_file_name(name, suffix), name)
    if _ENDS in files.in_folder - files.records.keys():
        warn(f"{files.expected(_ENDS)} is missing, so time-outs cannot be told from other steps.")
    wanted = {name: files.columns[name] for name in columns}
    return dataclasses.replace(files, columns=wanted, in_folder=frozenset())
