"""What transitions, sequences and states share: drawing, indexing, and the batch options."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from offline_replay.dataset.action_sets import full_set_numbers
from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import DatasetError, RowError, UsageError, require_positive
from offline_replay.formats.games import FULL_ACTION_NAMES, find_game
from offline_replay.sampling.epochs import BatchIterator, EpochPlan, GameItems
from offline_replay.sampling.options import Options
from offline_replay.sampling.records import make_record
from offline_replay.sampling.steps import Steps
from offline_replay.system.arrays import Array


class BatchSource(abc.ABC):
    """What `Dataset.transitions`, `.sequences` and `.states` give: items, read in batches.

    `len(source)` counts the items, `source[i]` is one, and `source[i:j]` is a batch. A batch
    is a named tuple of fresh NumPy arrays.

    Example:
        source = dataset.transitions(seed=0)
        batch = source.sample(32)
        for batch in source.batches(32, epochs=1): ...
    """

    kind: str

    def __init__(
        self, corpus: Corpus, table: EpisodeTable, first: Array, stop: Array, options: Options
    ) -> None:
        require_positive(stack_size=options.stack_size, threads=options.threads)
        self._corpus, self.options = corpus, options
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
        self.rng = np.random.default_rng(options.seed)
        names = [checkpoint.game for checkpoint in corpus.checkpoints]
        self.games = list(dict.fromkeys(name for name in names if name))
        ids = {name: number for number, name in enumerate(self.games)}
        self._game_ids = np.array([ids.get(n or "", -1) for n in names], np.int32)[table.file]
        self._has_several_games = len(set(names)) > 1
        self._by_game = GameItems(self._steps, self._game_ids) if options.balance_games else None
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
        items = as_integers(positions)
        if outside := items[(items < -len(self)) | (items >= len(self))].tolist():
            raise RowError(f"There is no {self.kind.lower()} {outside[0]}, only {len(self):,}.")
        batch = self.batch(items % len(self))
        return batch if np.ndim(positions) else _first_item(batch)

    def sample(self, batch_size: int) -> Any:
        """Draws `batch_size` items uniformly with replacement, by this source's own generator."""
        return self.batch(self.draw(self.rng, batch_size))

    def batches(
        self,
        batch_size: int,
        epochs: int | None = None,
        prefetch: int = 0,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
    ) -> BatchIterator:
        """An iterator over epochs without replacement, whose position can be saved.

        Args:
            batch_size: How many items a batch has.
            epochs: How many passes to make. The default is to go on for ever.
            prefetch: How many batches a thread builds ahead.
            shuffle: Gives each epoch an order of its own.
            seed: Decides those orders. The default is the source's seed, or 0.
            rank, world_size: This process, and the number of processes that share each epoch.
            drop_last: Drops a last, smaller batch, so that all processes get the same number.
        """
        plan = self.plan(batch_size, shuffle, seed, rank, world_size, drop_last)
        return BatchIterator(self.batch, plan, epochs, prefetch)

    def get_state(self) -> dict[str, Any]:
        """Where `sample` stands, ready for JSON."""
        return dict(self.rng.bit_generator.state)

    def set_state(self, state: dict[str, Any]) -> None:
        """Makes `sample` go on from a `state` that `get_state` gave."""
        self.rng.bit_generator.state = state

    def plan(self, batch_size: int, shuffle: bool, seed: int | None, *sharding: Any) -> EpochPlan:
        """Each batch's items. `batch_size`, `shuffle` and `seed` are as for `batches`."""
        seed = (self.options.seed or 0) if seed is None else seed
        return EpochPlan(len(self), self._by_game, batch_size, seed, shuffle, *sharding)

    def draw(self, rng: np.random.Generator, batch_size: int) -> Array:
        """Chooses `batch_size` items with `rng`, and reads no data."""
        require_positive(batch_size=batch_size)
        if self._by_game:
            return self._by_game.draw(rng, batch_size)
        return rng.integers(self._steps.total, size=batch_size)

    def batch(self, items: Array) -> Any:
        """The batch of these `items`, as users get it."""
        return self.finish(self.build(items))

    def build(self, items: Array) -> dict[str, Array]:
        """Reads the arrays of these `items`, and draws nothing."""
        episodes, steps = self._steps.at_items(items)
        fields = self._build(episodes, steps)
        if self._has_several_games:
            fields["game_id"] = self._game_ids[episodes]
        return fields

    def finish(self, fields: dict[str, Array]) -> Any:
        """Turns `fields` into a named tuple, and applies the transform."""
        record = make_record(self.kind, fields)
        return self.options.transform(record) if self.options.transform else record

    @abc.abstractmethod
    def _build(self, episodes: Array, steps: Array) -> dict[str, Array]: ...

    def _stacks(self, rows: Array, stacks_first: bool) -> Array:
        options = self.options
        return self._frames.stacks(rows, options.channels_first, stacks_first, options.threads)

    def _values(self, name: str, rows: Array, episodes: Array) -> Array:
        """A column at `rows`, whose first axis goes with `episodes`, and zeros at -1."""
        values = self._corpus.take(name, rows)
        values[rows < 0] = 0
        if name == "reward" and self.options.clip_rewards:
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
