"""The episodes that a run never trains on, and how well the agent does on them."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_replay.adapters.dopamine.agent_hooks import memory_of
from offline_replay.adapters.dopamine.fixed_replay_buffer import FixedReplayBuffer as Buffer
from offline_replay.adapters.dopamine.overrides import ROW_METHODS
from offline_replay.errors import UsageError, warn
from offline_replay.sampling.dataset import Dataset
from offline_replay.system.arrays import Array

PREFIX = "validation_"
_SHAPING = (*ROW_METHODS, "sample_transition_batch")


class HeldOut:
    """Runs of every seed hold out the same episodes. With no `fraction`, there are none."""

    def __init__(self, fraction: float | None, most_steps: int) -> None:
        self._fraction, self._most_steps = fraction, most_steps
        self._dataset: Dataset | None = None
        self._batches: list[Array] = []

    @property
    def narrow(self) -> Callable[[Dataset], Dataset] | None:
        """The selection that leaves the episodes to train on."""
        fraction = self._fraction
        if fraction is None:
            return None

        def set_aside(dataset: Dataset) -> Dataset:
            training, self._dataset = dataset.split(fraction, seed=0)
            return training

        return set_aside

    def prepare(self, agent: Any) -> None:
        """Chooses the transitions that every iteration is scored on."""
        if self._fraction is None:
            return
        if self._dataset is None:
            raise UsageError(
                "validation_fraction cannot reach a buffer that your own code builds. "
                "Leave the agent's buffer to the runner, or split the data yourself."
            )
        memory = memory_of(agent)
        if own := [n for n in _SHAPING if getattr(type(memory), n) is not getattr(Buffer, n)]:
            warn(f"Held-out transitions do not pass through {type(memory).__name__}.{own[0]}.")
        elements = memory.get_transition_elements()
        self._dtypes = {element.name: element.type for element in elements}
        self._source = memory.transitions_of(self._dataset)
        ids = {game: number for number, game in enumerate(memory.dataset.games)}
        # The source numbers only its own games. The last entry is for a row with no game.
        self._game_ids = np.array([*(ids.get(g, -1) for g in self._source.games), -1], np.int32)
        total, size = len(self._source), elements[0].shape[0]
        items = np.random.default_rng(0).choice(total, min(total, self._most_steps), replace=False)
        self._batches = np.split(items, range(size, len(items), size))

    def games_of(self, training: Dataset) -> list[str]:
        """Those of all the data. A game may have all its episodes held out."""
        return sorted({*training.games, *(() if self._dataset is None else self._dataset.games)})

    def describe(self) -> dict[str, Any]:
        return {} if self._dataset is None else {"validation": self._dataset.describe()}

    def score(self, agent: Any, policy: Callable[[Array], Array]) -> dict[str, float]:
        """A stock agent tells neither its loss nor its values, so it gets only an agreement."""
        sums: dict[str, float] = collections.defaultdict(float)
        for number, items in enumerate(self._batches):
            fields = self._source.build(items).items()
            batch = {n: v.astype(self._dtypes.get(n, v.dtype), copy=False) for n, v in fields}
            if self._source.games:
                batch["game_id"] = self._game_ids[batch.get("game_id", np.zeros_like(items))]
            if hasattr(agent, "learner"):
                means = agent.score(batch, number)
            else:
                means = {"agreement": np.mean(policy(batch["state"]) == batch["action"])}
            for name, mean in means.items():
                sums[name] += mean * len(items)
        steps = sum(map(len, self._batches))
        return {PREFIX + name: total / steps for name, total in sums.items()}
