"""Which slots of a checkpoint were written, and in what order."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from offline_replay.errors import DatasetError
from offline_replay.formats.checkpoint_content import Content, read_add_count
from offline_replay.formats.layouts.registry import read_array
from offline_replay.system.arrays import Array

_CONVINCING_ROWS = 64  # this many equal actions in a row are no coincidence


@dataclasses.dataclass(frozen=True)
class Ring:
    """A row's *time* counts from the oldest written row; its *slot* is its place in the file."""

    rows: int
    add_count: int
    fresh: bool  # the oldest row is the first that its buffer ever held
    is_circular: bool = True

    @property
    def filled(self) -> int:
        return min(self.add_count, self.rows)

    @property
    def wrapped(self) -> bool:
        return self.is_circular and self.add_count >= self.rows

    @property
    def oldest(self) -> int:
        return self.add_count % self.rows if self.wrapped else 0

    def slot(self, time: Any) -> Any:
        return (time + self.oldest) % self.rows

    def time(self, slot: Any) -> Any:
        return (slot - self.oldest) % self.rows

    def in_time_order(self, column: Array) -> Array:
        return np.roll(column, -self.oldest, axis=0) if self.oldest else column[: self.filled]


def find_ring(content: Content, notes: list[str]) -> Ring:
    rows, add_count = content.rows, content.add_count
    if not content.files.layout.is_ring:
        return Ring(rows, rows, fresh=True, is_circular=False)
    if add_count is None:
        notes.append(
            "there is no add_count, so the rows are assumed to be in time order, as in the public "
            "dataset, and the last row, which there is the oldest or uninitialised, is left out"
        )
        filled = rows - _stale_rows(content, notes)
        return Ring(rows, min(filled, rows - 1), fresh=content.files.suffix == 0)
    return Ring(rows, add_count, fresh=add_count <= rows and not _was_reset(content, add_count))


def _was_reset(content: Content, add_count: int) -> bool:
    """A run's last dump has its add_count set back to the cursor, and starts mid-episode."""
    if content.files.previous and not content.metadata:
        with contextlib.suppress(DatasetError):  # the other suffix's damage is not ours
            before = read_add_count(content.files.previous) or 0
            return before > add_count and before >= content.rows - 1
    return False


def _stale_rows(content: Content, notes: list[str]) -> int:
    """How many rows at the end only repeat the previous suffix, as in a run's last dump."""
    previous, actions = content.files.previous, content.columns["action"]
    if previous is None or "action" not in previous.columns:
        return 0
    try:
        before = read_array(previous.columns["action"])
    except DatasetError:
        return 0
    if before.shape != actions.shape:
        return 0
    # The last slot is written between the two dumps, so it tells nothing.
    changed = np.flatnonzero((before != actions).reshape(len(actions), -1).any(axis=1)[:-1])
    tail = actions[changed[-1] + 1 : -1] if len(changed) else actions[:0]
    if np.count_nonzero(np.diff(tail, axis=0)) < _CONVINCING_ROWS:
        return 0
    notes.append(f"suffix {content.files.suffix} ends with rows of the one before, taken as stale")
    return len(tail) + 1
