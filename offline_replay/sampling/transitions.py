"""Batches of transitions, exactly as Dopamine's buffer builds them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import RowError, require_discount, require_positive
from offline_replay.formats.layouts.layout import CORE_COLUMNS
from offline_replay.sampling.options import Options
from offline_replay.sampling.source import BatchSource, as_integers
from offline_replay.sampling.steps import LENGTH, index_of
from offline_replay.system.arrays import Array
from offline_replay.system.compiled import compiled

FIELDS = (
    *("state", "action", "reward", "next_state"),
    *("next_action", "next_reward", "terminal", "indices"),
)


class Transitions(BatchSource):
    """What `Dataset.transitions` gives. See `BatchSource` for how to read it.

    A batch has `state`, `action`, `reward`, `next_state`, `next_action`, `next_reward`,
    `terminal` and `indices`, in Dopamine's order, and then any extra columns.
    """

    kind = "Transition"

    def __init__(
        self,
        corpus: Corpus,
        table: EpisodeTable,
        update_horizon: int,
        gamma: float,
        options: Options,
    ) -> None:
        require_positive(update_horizon=update_horizon, stack_size=options.stack_size)
        require_discount(gamma)
        corpus.require("action", "reward", "terminal")
        first, stop = table.valid_transitions(corpus.wrapped, options.stack_size, update_horizon)
        super().__init__(corpus, table, first, stop, options)
        self._horizon = update_horizon
        self._discounts = np.array([math.pow(gamma, n) for n in range(update_horizon)], np.float32)
        self.extras = {
            name: f"stored_{name}" if name in (*FIELDS, "game_id") else name
            for name in corpus.schema
            if name not in CORE_COLUMNS
        }
        # After a terminal, Dopamine reads on into the next row. That is padding, unless there
        # is no stack; we give zeros wherever it would mix two episodes in one state.
        unpadded = np.array([checkpoint.padding == 0 for checkpoint in corpus.checkpoints])
        self._reads_on = unpadded[table.file] & (options.stack_size == 1)

    def at(self, indices: Any) -> Any:
        """The batch for these dataset indices. One that is not a valid transition is an error."""
        return self.batch(self.items_at(indices))

    def is_valid(self, indices: Any) -> Array:
        """Whether a transition starts at each of these dataset `indices`."""
        return self._steps.items(as_integers(indices)) >= 0

    def items_at(self, indices: Any) -> Array:
        """The item at each of these dataset `indices`, which must all be valid."""
        indices = as_integers(indices)
        items = self._steps.items(indices)
        if (items < 0).any():
            raise self._refusal(int(indices[items.argmin()]))
        return items

    def indices_of(self, items: Array) -> Array:
        """The dataset index of each of these `items`."""
        rows = self._steps.stack_rows(*self._steps.at_items(items), np.zeros(1, np.int64), 1)
        return rows[:, 0, 0]

    def state_rows(self, index: int) -> Array:
        """The rows of the stack that ends at `index`, a step whose earlier frames are known."""
        episodes, steps = self._steps.at_indices(as_integers(index))
        depth = self.options.stack_size
        if steps[0] < self._steps.table[episodes].first_stacked_step(depth)[0]:
            raise self._refusal(index)
        return self._steps.stack_rows(episodes, steps, np.zeros(1, np.int64), depth)

    def state_at(self, index: int) -> Array:
        """The stacked state at the step with this dataset `index`."""
        state: Array = self._stacks(self.state_rows(index), stacks_first=False)[0, 0]
        return state

    def _build(self, episodes: Array, steps: Array) -> dict[str, Array]:
        depth, schema = self.options.stack_size, self._corpus.schema
        stacks, path, terminal = _plan(
            self._steps.spans, self._reads_on, episodes, steps, depth, self._horizon
        )
        here, after = stacks[:, 0, -1], stacks[:, 1, -1]
        states = self._stacks(stacks, stacks_first=True)
        rewards = self._values("reward", path, episodes)
        if self._horizon == 1:
            reward = rewards[:, 0] + 0  # as a sum would, this turns -0.0 into 0.0
        else:
            steps_last = rewards if rewards.ndim == 2 else np.moveaxis(rewards, 1, -1)  # it is slow
            reward = np.add.reduce(steps_last * self._discounts, -1)
        fields = {
            "state": states[0],
            "action": self._values("action", here, episodes),
            "reward": reward.astype(schema["reward"][1], copy=False),
            "next_state": states[1],
            "next_action": self._values("action", after, episodes),
            "next_reward": self._values("reward", after, episodes),
            "terminal": terminal.astype(schema["terminal"][1]),
            "indices": here.astype(self._corpus.index_dtype),
        }
        for name, field in self.extras.items():
            fields[field] = self._corpus.take(name, here)
        return fields

    def _refusal(self, index: int) -> RowError:
        corpus, indices = self._corpus, as_integers(index)
        (file,), (time,) = corpus.locate(indices)
        if time < 0:
            return RowError(f"Index {index} is out of range: there are {corpus.bases[-1]:,} rows.")
        checkpoint = corpus.checkpoints[file]
        own = checkpoint.episodes
        (episode,), (step,) = self._steps.at_indices(indices)
        if time >= checkpoint.ring.filled:
            why = "lies past add_count, so it is uninitialised, or stale from an earlier suffix"
        elif not np.any((own.start <= time) & (time < own.start + own.length)):
            why = "is padding before an episode, not a step"
        elif step < 0:
            why = "is outside the selection"
        elif time + self._horizon > self._steps.table.wall[episode]:
            why = f"is within the horizon ({self._horizon}) of a time-out, a cut or the file's end"
        else:
            why = "is so close to the oldest row at hand that its stack is incomplete"
        slot = index - corpus.bases[file]
        return RowError(
            f"Index {index}, row {slot} of {checkpoint.files}, {why}. Use a valid transition."
        )


@compiled
def _plan(
    spans: Array, reads_on: Array, episodes: Array, steps: Array, depth: int, horizon: int
) -> tuple[Array, Array, Array]:
    """The rows of both stacks, the rows whose rewards count, and whether a terminal is met."""
    stacks = np.full((len(steps), 2, depth), -1)
    path = np.full((len(steps), horizon), -1)
    terminal = np.empty(len(steps), np.bool_)
    for item in range(len(steps)):
        span, step = spans[episodes[item]], steps[item]
        # A valid transition reaches its episode's end only if that is a terminal.
        arrival = min(step + horizon, span[LENGTH])
        terminal[item] = arrival == span[LENGTH]
        for ahead in range(arrival - step):
            path[item, ahead] = index_of(span, step + ahead)
        for stack, newest in enumerate((step, arrival)):
            for age in range(min(depth, newest + 1)):
                if newest - age < span[LENGTH] or reads_on[episodes[item]]:
                    stacks[item, stack, depth - 1 - age] = index_of(span, newest - age)
    return stacks, path, terminal
