"""Epochs without replacement, as a function of the seed and the position."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from offline_replay.errors import UsageError, require_positive
from offline_replay.sampling.permutation import permute
from offline_replay.sampling.prefetch import Prefetcher
from offline_replay.sampling.steps import Steps
from offline_replay.system.arrays import Array
from offline_replay.system.versions import Format

FORMAT = Format("offline_replay.position", 1)


class GameItems:
    """Numbers each game's items apart, so that games can be drawn equally often."""

    def __init__(self, steps: Steps, game_ids: Array) -> None:
        order = np.argsort(game_ids, kind="stable")
        self._ends = steps.counts[order].cumsum()
        self._shifts = steps.ends[order] - self._ends
        sizes = np.bincount(game_ids + 1, steps.counts).astype(np.int64)
        self.sizes = sizes[sizes > 0]
        self._starts = self.sizes.cumsum() - self.sizes

    def items(self, games: Array, within: Array) -> Array:
        positions = self._starts[games] + within
        items: Array = positions + self._shifts[self._ends.searchsorted(positions, "right")]
        return items

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        games = rng.integers(len(self.sizes), size=count)
        return self.items(games, rng.integers(self.sizes[games]))


@dataclasses.dataclass(frozen=True)
class EpochPlan:
    """Which items are in each batch of one process. Processes take turns along one order."""

    size: int
    by_game: GameItems | None
    batch_size: int
    seed: int
    shuffle: bool = True
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False  # also gives every process the same number of batches

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size, world_size=self.world_size)
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank must be from 0 to {self.world_size - 1}, not {self.rank}.")
        if len(self) == 0:
            raise UsageError(
                f"{self.size:,} items make no batch of {self.batch_size} for each of "
                f"{self.world_size} processes. Use a smaller batch, or more data."
            )

    def __len__(self) -> int:
        """Batches in one epoch."""
        if self.drop_last:
            return self.size // (self.batch_size * self.world_size)
        return -(-len(range(self.rank, self.size, self.world_size)) // self.batch_size)

    def items(self, epoch: int, batch: int) -> Array:
        stride = self.batch_size * self.world_size
        stop = min((batch + 1) * stride, self.size)
        positions = np.arange(batch * stride + self.rank, stop, self.world_size)
        if self.by_game is None:
            return self._order(positions, self.size, (epoch,))
        return self._balanced(self.by_game, epoch * self.size + positions)

    def _balanced(self, by_game: GameItems, positions: Array) -> Array:
        """Games take turns, and each goes through all its items before repeating one."""
        count = len(by_game.sizes)
        turns = positions // count
        # Rotated as turns pass, or a process could be dealt the same game every time.
        games = (positions + turns * count // np.lcm(count, self.world_size)) % count
        passes, within = np.divmod(turns, by_game.sizes[games])
        for game, lap in set(zip(games.tolist(), passes.tolist(), strict=True)):
            chosen = (games == game) & (passes == lap)
            within[chosen] = self._order(within[chosen], int(by_game.sizes[game]), (lap, game))
        return by_game.items(games, within)

    def _order(self, positions: Array, size: int, key: tuple[int, ...]) -> Array:
        return permute(positions, size, (self.seed, *key)) if self.shuffle else positions


class BatchIterator(Iterator[Any]):
    """NumPy batches, epoch after epoch, with a position that can be saved."""

    def __init__(
        self, build: Callable[[Array], Any], plan: EpochPlan, epochs: int | None, prefetch: int
    ) -> None:
        if epochs is not None:
            require_positive(epochs=epochs)
        self._plan, self._position = plan, 0
        self._stop = None if epochs is None else epochs * len(plan)
        self._batches = Prefetcher(self._draw, build, self._tell, self._seek, prefetch)

    def __next__(self) -> Any:
        if self._stop is not None and self._batches.state() >= self._stop:
            raise StopIteration
        return self._batches.next()

    def get_state(self) -> dict[str, Any]:
        """The position of the next batch, ready for JSON."""
        return self._identity() | {"batches": self._batches.state()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, value in self._identity().items():
            if state.get(name) != value:
                raise UsageError(
                    f"This position was saved with {name}={state.get(name)!r}, not {value!r}. "
                    "Build the iterator as it was built then."
                )
        self._batches.rewind()
        self._seek(state["batches"])

    def _identity(self) -> dict[str, Any]:
        settings = vars(self._plan) | {"by_game": self._plan.by_game is not None}
        del settings["rank"]  # so that one process may save the position for all
        return FORMAT.stamp({name: int(value) for name, value in settings.items()})

    def _draw(self) -> Array:
        self._position += 1
        return self._plan.items(*divmod(self._position - 1, len(self._plan)))

    def _tell(self) -> int:
        return self._position

    def _seek(self, position: int) -> None:
        self._position = position
