"""Episodes as users see them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import RowError, require_discount
from offline_replay.formats.layouts import CORE_COLUMNS
from offline_replay.system.arrays import Array


class Episode:
    """The steps of one episode that the files hold. Arrays are read on each access.

    `has_start` and `has_end` say whether its real start and end are among them, and
    `terminated` is false after a time-out or a cut.
    """

    def __init__(self, corpus: Corpus, table: EpisodeTable, number: int) -> None:
        self._corpus, self._file = corpus, int(table.file[number])
        self._start, self._length = int(table.start[number]), int(table.length[number])
        self._reward_sum = float(table.reward_sum[number])
        self.checkpoint = corpus.checkpoints[self._file]
        self.game, self.run = self.checkpoint.game, self.checkpoint.run
        self.suffix = self.checkpoint.suffix
        self.has_start, self.has_end = bool(table.has_start[number]), bool(table.has_end[number])
        self.terminated = bool(table.terminated[number])
        self.complete = self.has_start and self.has_end

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Episode) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.checkpoint.folder, self.suffix, self._start, self._length

    def __repr__(self) -> str:
        facts = [self.game, self.run and f"run {self.run}", f"suffix {self.suffix}"]
        facts.append(f"{len(self):,} steps")
        if "reward" in self._corpus.schema:
            facts.append(f"{'return' if self.complete else 'partial reward'} {self._reward_sum:g}")
        facts.append(None if self.has_start else "start cut")
        facts.append(
            "terminated" if self.terminated else "timed out" if self.has_end else "end cut"
        )
        return f"<Episode {', '.join(filter(None, facts))}>"

    @property
    def indices(self) -> Array:
        """Each step's index in the dataset."""
        return self._corpus.indices(self._file, self._start, self._length)

    @property
    def observations(self) -> Array:
        return self.frames()

    def frames(self, start: int | None = None, stop: int | None = None) -> Array:
        """`observations[start:stop]`, without decoding the rest."""
        start, stop, _ = slice(start, stop).indices(self._length)
        indices = self._corpus.indices(self._file, self._start + start, stop - start)
        return self._corpus.frames_of([self._file]).read(indices)

    @property
    def actions(self) -> Array:
        return self._column("action")

    @property
    def rewards(self) -> Array:
        return self._column("reward")

    @property
    def extras(self) -> dict[str, Array]:
        return {n: self._column(n) for n in self._corpus.schema if n not in CORE_COLUMNS}

    @property
    def total_reward(self) -> float:
        """The sum of `rewards`. It is the episode's return only if the episode is `complete`."""
        self._corpus.require("reward")
        return self._reward_sum

    def returns_to_go(self, gamma: float = 1.0) -> Array:
        """The discounted sum from each step to the end. All NaN if the end was cut off."""
        require_discount(gamma)
        returns = self.rewards.astype(np.float64)
        if not self.has_end:
            return np.full_like(returns, np.nan)
        span = 1
        while span < len(returns):  # each pass doubles the steps that every entry covers
            returns[:-span] += gamma**span * returns[span:]
            span *= 2
        return returns

    def _column(self, name: str) -> Array:
        self._corpus.require(name)
        slots = self.indices - self._corpus.bases[self._file]
        column: Array = self.checkpoint.columns[name][slots].astype(self._corpus.schema[name][1])
        return column


class Episodes(Sequence[Episode]):
    """A dataset's episodes, in file and time order."""

    def __init__(self, corpus: Corpus, table: EpisodeTable) -> None:
        self._corpus, self._table = corpus, table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Episode]:
        return (Episode(self._corpus, self._table, number) for number in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Episode: ...
    @overload
    def __getitem__(self, key: slice) -> Episodes: ...
    def __getitem__(self, key: Any) -> Episode | Episodes:
        if isinstance(key, slice):
            return Episodes(self._corpus, self._table[key])
        if not -len(self) <= operator.index(key) < len(self):
            raise RowError(f"There is no episode {key}: the dataset has {len(self):,}.")
        return Episode(self._corpus, self._table, key)

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,}, of which {self.complete.sum():,} complete>"

    @property
    def lengths(self) -> Array:
        return self._table.length.copy()

    @property
    def complete(self) -> Array:
        return self._table.complete

    @property
    def returns(self) -> Array:
        """NaN for a cut episode, whose return nobody knows."""
        self._corpus.require("reward")
        return np.where(self.complete, self._table.reward_sum, np.nan)
