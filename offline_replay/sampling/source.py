"""What transitions, sequences and states share: drawing, indexing, and the batch options."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_replay.dataset.action_sets import full_set_numbers
from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import DatasetError, RowError, UsageError, require_positive
from offline_replay.formats.games import FULL_ACTION_NAMES, find_game
from offline_replay.sampling.epochs import BatchIterator, EpochPlan, GameRanks
from offline_replay.sampling.records import Record, make_record
from offline_replay.sampling.steps import Steps
from offline_replay.system.arrays import Array


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments that every kind of batch takes."""

    stack_size: int = 4
    seed: int | None = None
    clip_rewards: bool = False
    channels_first: bool = False
    full_action_set: bool = False
    balance_games: bool = False
    transform: Callable[[Record], Any] | None = None  # gets a whole batch
    threads: int = 1


class BatchSource(abc.ABC):
    """A sequence of items that is always read in whole batches."""

    kind: str

    def __init__(
        self, corpus: Corpus, table: EpisodeTable, first: Array, stop: Array, options: Options
    ) -> None:
        require_positive(stack_size=options.stack_size, threads=options.threads)
        self._corpus, self._options = corpus, options
        self._steps = Steps(corpus, table, first, stop)
        if not self._steps.total:
            raise DatasetError(
                corpus.checkpoints[0].folder,
                f"there is nothing to sample: the selection's {len(table):,} episodes, of which "
                f"{table.complete.sum():,} are complete, hold no valid {self.kind.lower()}s",
                "Select more data, or use a shorter stack or horizon",
            )
        files = np.unique(table.file).tolist()
        self._frames = corpus.frames_of(files)
        self._frames.prepare(files)
        self._rng = np.random.default_rng(options.seed)
        names = [checkpoint.game for checkpoint in corpus.checkpoints]
        self.games = list(dict.fromkeys(name for name in names if name))
        ids = {name: number for number, name in enumerate(self.games)}
        self._game_ids = np.array([ids.get(n or "", -1) for n in names], np.int32)[table.file]
        self._has_several_games = len(set(names)) > 1
        self._by_game = GameRanks(self._steps, self._game_ids) if options.balance_games else None
        if not options.full_action_set:
            _require_one_numbering(corpus, files)
        self._action_map = _full_action_map(corpus, files) if options.full_action_set else None

    def __len__(self) -> int:
        return self._steps.total

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,}>"

    def __getitem__(self, positions: Any) -> Any:
        """One item for an integer; a batch for a slice, a list or an array."""
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        ranks = as_integers(positions)
        if outside := ranks[(ranks < -len(self)) | (ranks >= len(self))].tolist():
            raise RowError(f"There is no {self.kind.lower()} {outside[0]}, only {len(self):,}.")
        batch = self._batch(ranks % len(self))
        return batch if np.ndim(positions) else _first_item(batch)

    def sample(self, batch_size: int) -> Any:
        """A batch drawn uniformly with replacement, by this source's own generator."""
        return self._batch(self._draw(batch_size))

    def batches(
        self, batch_size: int, epochs: int | None = None, prefetch: int = 0, **order: Any
    ) -> BatchIterator:
        """Epochs without replacement, for ever unless `epochs` is given.

        `order` takes shuffle, seed, rank, world_size and drop_last.
        """
        return BatchIterator(self._batch, self._plan(batch_size, **order), epochs, prefetch)

    def get_state(self) -> dict[str, Any]:
        """Where `sample` stands, ready for JSON."""
        return dict(self._rng.bit_generator.state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state

    def _plan(self, batch_size: int, seed: int | None = None, **order: Any) -> EpochPlan:
        seed = (self._options.seed or 0) if seed is None else seed
        return EpochPlan(len(self), self._by_game, batch_size, seed, **order)

    def _draw(self, batch_size: int) -> Array:
        require_positive(batch_size=batch_size)
        if self._by_game:
            return self._by_game.draw(self._rng, batch_size)
        return self._rng.integers(self._steps.total, size=batch_size)

    def _batch(self, ranks: Array) -> Any:
        return self._finish(self._fields(ranks))

    def _fields(self, ranks: Array) -> dict[str, Array]:
        episodes, steps = self._steps.at_ranks(ranks)
        fields = self._build(episodes, steps)
        if self._has_several_games:
            fields["game_id"] = self._game_ids[episodes]
        return fields

    def _finish(self, fields: dict[str, Array]) -> Any:
        record = make_record(self.kind, fields)
        return self._options.transform(record) if self._options.transform else record

    @abc.abstractmethod
    def _build(self, episodes: Array, steps: Array) -> dict[str, Array]: ...

    def _stacks(self, rows: Array, stacks_first: bool) -> Array:
        options = self._options
        return self._frames.stacks(rows, options.channels_first, stacks_first, options.threads)

    def _values(self, name: str, rows: Array, episodes: Array) -> Array:
        """A column at `rows`, whose first axis goes with `episodes`, and zeros at -1."""
        values = self._corpus.take(name, rows)
        values[rows < 0] = 0
        if name == "reward" and self._options.clip_rewards:
            values.clip(-1, 1, out=values)
        if name == "action" and self._action_map is not None:
            files = self._steps.table.file[episodes].reshape(-1, *[1] * (values.ndim - 1))
            values[...] = self._action_map[files, values]
            values[rows < 0] = 0
        return values


def as_integers(values: Any) -> Array:
    array = np.asarray(values)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"Expected a whole number or a list of them, not {values!r:.80}.")
    return array.astype(np.int64).reshape(-1)


def _first_item(batch: Any) -> Any:
    """Takes the batch axis off whatever a transform returned."""
    if isinstance(batch, dict):
        return {name: _first_item(value) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))([_first_item(value) for value in batch])
    return batch[0]


def _require_one_numbering(corpus: Corpus, files: list[int]) -> None:
    is_full: dict[str | None, bool] = {}
    for checkpoint in (corpus.checkpoints[file] for file in files):
        own = checkpoint.full_action_set
        if find_game(checkpoint.game or "") and is_full.setdefault(checkpoint.game, own) != own:
            raise DatasetError(
                checkpoint.files.columns["action"],
                f"some files of {checkpoint.game} number their actions in its minimal set, and "
                "others in the full set",
                "Pass full_action_set=True, or export them together first",
            )


def _full_action_map(corpus: Corpus, files: list[int]) -> Array:
    """For each file, the number in ALE's full set of each action as stored."""
    mapping = np.zeros((len(corpus.checkpoints), len(FULL_ACTION_NAMES)), np.int64)
    for file in files:
        checkpoint = corpus.checkpoints[file]
        numbers = full_set_numbers(
            checkpoint, checkpoint.columns["action"][: checkpoint.ring.filled]
        )
        mapping[file, : len(numbers)] = numbers
    return mapping
