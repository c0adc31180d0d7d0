"""Windows of consecutive steps, for sequence models."""

from __future__ import annotations

import numpy as np

from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import require_discount, require_positive
from offline_replay.sampling.options import Options
from offline_replay.sampling.source import BatchSource
from offline_replay.sampling.steps import LENGTH, index_of
from offline_replay.system.arrays import Array
from offline_replay.system.compiled import compiled

# Returns-to-go are kept for every 64th row only, and worked out from there for each window.
_SPACING = 64


class Sequences(BatchSource):
    """One window starts at each step. After the episode's end every field is zero.

    Cut episodes are left out unless asked for. They have NaN returns-to-go where the end is
    missing; where the start is, timesteps are -1 and windows begin once a stack is whole.
    """

    kind = "Sequence"

    def __init__(
        self,
        corpus: Corpus,
        table: EpisodeTable,
        length: int,
        gamma: float,
        complete_only: bool,
        options: Options,
    ) -> None:
        require_positive(length=length, stack_size=options.stack_size)
        require_discount(gamma)
        stop = np.where(table.complete | (not complete_only), table.length, 0)
        super().__init__(corpus, table, table.first_stacked_step(options.stack_size), stop, options)
        self._offsets = np.arange(length)
        self._discounting = (float(gamma), 1.0 if options.clip_rewards else np.inf)
        self._has_rewards = "reward" in corpus.schema
        if self._has_rewards:
            spans = self._steps.spans[self._steps.counts > 0]
            self._anchors = _anchor_returns(self._reward_matrix(), spans, *self._discounting)

    def _reward_matrix(self) -> Array:
        column = self._corpus.column("reward")
        matrix = column.reshape(len(column), -1)
        return matrix.astype(np.float32) if matrix.dtype == np.float16 else matrix

    def _build(self, episodes: Array, steps: Array) -> dict[str, Array]:
        stacks = self._steps.stack_rows(episodes, steps, self._offsets, self.options.stack_size)
        rows, table = stacks[:, :, -1], self._steps.table
        mask = rows >= 0
        fields = {
            "observations": self._stacks(stacks, stacks_first=False),
            "actions": self._values("action", rows, episodes),
        }
        if self._has_rewards:
            rewards = fields["rewards"] = self._values("reward", rows, episodes)
            spans, length = self._steps.spans[episodes], len(self._offsets)
            returns = _window_returns(
                self._reward_matrix(), self._anchors, spans, steps, length, *self._discounting
            )
            returns[mask & ~table.has_end[episodes, None]] = np.nan
            dtype = np.promote_types(rewards.dtype, np.float32)
            fields["returns_to_go"] = returns.reshape(rewards.shape).astype(dtype)
        timesteps = np.where(table.has_start[episodes, None], steps[:, None] + self._offsets, -1)
        return fields | {"timesteps": timesteps * mask, "mask": mask}


@compiled
def _anchor_returns(rewards: Array, spans: Array, gamma: float, clip: float) -> Array:
    anchors = np.zeros((len(rewards) // _SPACING + 1, rewards.shape[1]))
    for span in spans:
        for part in range(rewards.shape[1]):
            total = 0.0
            for step in range(span[LENGTH] - 1, -1, -1):
                index = index_of(span, step)
                total = min(max(rewards[index, part], -clip), clip) + gamma * total
                if index % _SPACING == 0:
                    anchors[index // _SPACING, part] = total
    return anchors


@compiled
def _window_returns(
    rewards: Array,
    anchors: Array,
    spans: Array,
    steps: Array,
    length: int,
    gamma: float,
    clip: float,
) -> Array:
    returns = np.zeros((len(steps), length, rewards.shape[1]))
    for window in range(len(steps)):
        span, first = spans[window], steps[window]
        known = min(first + length, span[LENGTH])
        while known < span[LENGTH] and index_of(span, known) % _SPACING:
            known += 1
        for part in range(rewards.shape[1]):
            total = anchors[index_of(span, known) // _SPACING, part] if known < span[LENGTH] else 0
            for step in range(known - 1, first - 1, -1):
                total = min(max(rewards[index_of(span, step), part], -clip), clip) + gamma * total
                if step < first + length:
                    returns[window, step - first, part] = total
    return returns
