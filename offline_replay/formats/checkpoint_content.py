"""Reads everything in a checkpoint but its frames, and checks that the files agree."""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np

from offline_replay.errors import COPY_AGAIN, DatasetError
from offline_replay.formats.discovery import read_metadata
from offline_replay.formats.index_set import read_index_set
from offline_replay.formats.layouts import CORE_COLUMNS, CheckpointFiles
from offline_replay.formats.metadata import Metadata
from offline_replay.formats.npy import Array, Header, read_array, read_header


@dataclasses.dataclass(frozen=True)
class Content:
    """A checkpoint as stored, in slot order. None is what the files do not say."""

    files: CheckpointFiles
    rows: int
    columns: dict[str, Array]  # all but the observations
    observations: Header | None
    add_count: int | None
    stack_size: int | None  # the writer's
    episode_ends: set[int] | None
    metadata: Metadata | None


def read_content(files: CheckpointFiles) -> Content:
    files.check_complete()
    names = sorted(files.columns, key=lambda n: ((*CORE_COLUMNS, n).index(n), n))
    columns = {name: read_array(files.columns[name]) for name in names if name != "observation"}
    frames = files.columns.get("observation")
    observations = read_header(frames) if frames else None
    shapes = {name: column.shape for name, column in columns.items()}
    rows = _common_length(
        files, shapes | ({"observation": observations.shape} if observations else {})
    )
    if shapes.get("terminal", (rows,)) not in ((rows,), (rows, 1)):
        cause = f"it has shape {shapes['terminal']}, not one flag a row"
        raise DatasetError(files.columns["terminal"], cause, COPY_AGAIN)
    add_count = read_add_count(files)
    stack_size = None if add_count is None else _writer_stack_size(files, add_count, rows)
    ends = None
    if location := files.records.get("episode_end_indices"):
        ends = read_index_set(location)
        if ends and not 0 <= min(ends) <= max(ends) < rows:
            cause = f"it names rows outside the checkpoint's {rows:,}"
            raise DatasetError(location, cause, COPY_AGAIN)
    metadata = read_metadata(files)
    return Content(files, rows, columns, observations, add_count, stack_size, ends, metadata)


def read_add_count(files: CheckpointFiles) -> int | None:
    location = files.records.get("add_count")
    if location is None:
        return None
    count = read_array(location)
    if count.size != 1 or count.dtype.kind not in "iu" or not 0 <= count.item() < 1 << 62:
        found = count.item() if count.size == 1 else f"an array of shape {count.shape}"
        raise DatasetError(location, f"add_count is {found}, which is impossible", COPY_AGAIN)
    return int(count.item())


def _common_length(files: CheckpointFiles, shapes: dict[str, tuple[int, ...]]) -> int:
    lengths = {name: shape[0] if shape else 0 for name, shape in shapes.items()}
    rows = Counter(lengths.values()).most_common(1)[0][0]
    for name, length in lengths.items():
        if length != rows or length == 0:
            others = f", and the other columns have a length of {rows:,}" if length != rows else ""
            remedy = "Copy all files of this suffix again from one source"
            raise DatasetError(files.columns[name], f"it has {length:,} rows{others}", remedy)
    return rows


def _writer_stack_size(files: CheckpointFiles, add_count: int, rows: int) -> int | None:
    """invalid_range runs from before the cursor to one stack after it."""
    location = files.records.get("invalid_range")
    if location is None or add_count == 0:
        return None
    slots = read_array(location)
    is_range = slots.ndim == 1 and len(slots) > 0 and 0 <= slots.min() <= slots.max() < rows
    if not is_range or np.any((slots[:-1].astype(np.int64) + 1) % rows != slots[1:]):
        raise DatasetError(location, f"it is not a range of the {rows:,} rows", COPY_AGAIN)
    at_cursor = np.flatnonzero(slots == add_count % rows)
    if not len(at_cursor):
        raise DatasetError(
            files.records["add_count"],
            f"add_count {add_count:,} is impossible: {location.name} puts the cursor "
            f"between rows {slots[0]:,} and {slots[-1]:,}",
            "Copy all files of this suffix again from one source",
        )
    return len(slots) - int(at_cursor[-1])
