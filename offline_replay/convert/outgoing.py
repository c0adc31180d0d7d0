"""What the writer of an export format is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from offline_replay.system.arrays import Array


@dataclasses.dataclass(frozen=True)
class LazyFrames:
    """Observations that are read only as they are sliced."""

    read: Callable[[int | None, int | None], Array]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Array:
        return self.read(span.start, span.stop)


@dataclasses.dataclass(frozen=True)
class OutgoingEpisode:
    observations: LazyFrames
    actions: Array
    rewards: Array
    returns_to_go: Array  # NaN where the end was cut off
    extras: dict[str, Array]
    terminated: bool
    has_start: bool
    has_end: bool

    def __len__(self) -> int:
        return len(self.actions)
