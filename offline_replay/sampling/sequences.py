"""Windows of consecutive steps, for sequence models."""

from __future__ import annotations

import numpy as np

from offline_replay.dataset.column_reader import read_row
from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable
from offline_replay.errors import require_discount, require_flags, require_whole
from offline_replay.sampling.options import MAX_STEPS, Options
from offline_replay.sampling.source import BatchSource
from offline_replay.sampling.steps import BASE, FILE, LENGTH, index_of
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
    fields = ("observations", "actions", "rewards", "returns_to_go", "timesteps", "mask")

    def __init__(
        self,
        corpus: Corpus,
        table: EpisodeTable,
        length: int,
        gamma: float,
        complete_only: bool,
        options: Options,
    ) -> None:
        require_whole("length", length, 1, MAX_STEPS)
        require_flags(complete_only=complete_only)
        require_discount(gamma)
        stop = np.where(table.complete | (not complete_only), table.length, 0)
        steps = (table.first_stacked_step(options.stack_size), stop)
        super().__init__(corpus, table, steps, length, options)
        self._offsets = np.arange(length)
        self._discounting = (float(gamma), 1.0 if options.clip_rewards else np.inf)
        self._has_rewards = "reward" in corpus.schema
        if self._has_rewards:
            spans = self._steps.spans[self._steps.counts > 0]
            self._anchors = np.zeros((corpus.bases[-1] // _SPACING + 1, len(self._rewards()[1])))
            _fill_anchors(self._anchors, *self._rewards(spans), spans, *self._discounting)

    def _rewards(self, spans: Array | None = None) -> tuple[Array, Array]:
        """Where compiled code finds the rewards of these episodes, and room for one."""
        reader = self._corpus.reader("reward")
        for file in () if spans is None else np.unique(spans[:, FILE]).tolist():
            reader.place(file)
        return reader.places, reader.blank.copy()

    def _build(self, items: Array) -> tuple[dict[str, Array], Array, Array]:
        episodes, steps = self._steps.at_items(items)
        stacks = self._steps.stack_rows(episodes, steps, self._offsets, self.options.stack_size)
        rows, table = stacks[:, :, -1], self._steps.table
        mask = rows >= 0
        fields = {
            "observations": self._stacks(stacks, stacks_first=False),
            "actions": self._values("action", rows, episodes[:, None]),
        }
        if self._has_rewards:
            rewards = fields["rewards"] = self._values("reward", rows, episodes[:, None])
            spans, length = self._steps.spans[episodes], len(self._offsets)
            # Reading the rewards above has placed their files.
            returns = _window_returns(
                *self._rewards(), self._anchors, spans, steps, length, *self._discounting
            )
            returns[mask & ~table.has_end[episodes, None]] = np.nan
            dtype = np.promote_types(rewards.dtype, np.float32)
            fields["returns_to_go"] = returns.reshape(rewards.shape).astype(dtype)
        timesteps = np.where(table.has_start[episodes, None], steps[:, None] + self._offsets, -1)
        return fields | {"timesteps": timesteps * mask, "mask": mask}, rows, episodes


@compiled
def _fill_anchors(
    anchors: Array, places: Array, reward: Array, spans: Array, gamma: float, clip: float
) -> None:
    for span in spans:
        total = np.zeros(len(reward))
        for step in range(span[LENGTH] - 1, -1, -1):
            index = index_of(span, step)
            read_row(places, span[FILE], index - span[BASE], reward)
            for part in range(len(reward)):
                total[part] = min(max(reward[part], -clip), clip) + gamma * total[part]
                if index % _SPACING == 0:
                    anchors[index // _SPACING, part] = total[part]


@compiled
def _window_returns(
    places: Array,
    reward: Array,
    anchors: Array,
    spans: Array,
    steps: Array,
    length: int,
    gamma: float,
    clip: float,
) -> Array:
    returns, total = np.zeros((len(steps), length, len(reward))), np.zeros(len(reward))
    for window in range(len(steps)):
        span, first = spans[window], steps[window]
        known = min(first + length, span[LENGTH])
        while known < span[LENGTH] and index_of(span, known) % _SPACING:
            known += 1
        for part in range(len(reward)):
            is_end = known == span[LENGTH]
            total[part] = 0 if is_end else anchors[index_of(span, known) // _SPACING, part]
        for step in range(known - 1, first - 1, -1):
            read_row(places, span[FILE], index_of(span, step) - span[BASE], reward)
            for part in range(len(reward)):
                total[part] = min(max(reward[part], -clip), clip) + gamma * total[part]
                if step < first + length:
                    returns[window, step - first, part] = total[part]
    return returns
