"""The weights of one run, and the updates that change them. It is given its batches."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from offline_replay.agents.batch import Batch
from offline_replay.agents.model import Model, Networks, Transposed, Weights
from offline_replay.agents.objective import Objective
from offline_replay.agents.updates import Augmentation, Updates
from offline_replay.errors import DatasetError
from offline_replay.system.arrays import Array

_CALLS_IN_FLIGHT = 2
_MOST_FUSED = 64
_MOST_FUSED_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A policy whose weights no later update changes. Any thread may call it."""

    model: Model
    weights: Weights

    def action_values(self, states: Any, seeds: Any = 0) -> Array:
        """Of shape (batch, actions). A row's random numbers depend on its state and seed alone."""
        seeds = np.broadcast_to(np.asarray(seeds).astype(np.uint32), len(states))
        weights = self._for_batches if len(states) > 1 else self.weights
        return np.asarray(self.model.action_values(weights, states, seeds))

    @functools.cached_property
    def _for_batches(self) -> Weights:
        """A CPU multiplies a small batch by a large matrix twice as fast if that is transposed."""

        def stored(leaf: jax.Array) -> Any:
            return Transposed(leaf.T) if leaf.ndim == 2 and leaf.size >= 1 << 20 else leaf

        on_cpu = jax.default_backend() == "cpu"
        return jax.tree.map(stored, self.weights) if on_cpu else self.weights

    def features(self, states: Any) -> Array:
        return np.asarray(self.model.features(self.weights, states))


class Learner:
    """Minimises an objective.

    Args:
        networks: What `objective.networks` gave.
        key: Seeds the weights, and whatever the objective and `augment` draw.
        example_states, example_batch: Only their shapes and dtypes matter. Without a batch, only
            the networks that act are built, which is enough to load weights and play.
        preprocess: Is applied to every batch of states before a network sees it.
        augment: Is applied to the states of each update, before that.
    """

    def __init__(
        self,
        objective: Objective,
        networks: Networks,
        optimizer: optax.GradientTransformation,
        key: jax.Array,
        example_states: Any,
        example_batch: Batch | None = None,
        preprocess: Callable[[jax.Array], jax.Array] | None = None,
        augment: Augmentation | None = None,
    ) -> None:
        self.optimizer, self._key = optimizer, key
        self._preprocess, self._augment = preprocess, augment
        self._example = example_batch
        self.use(objective, networks)

        def first_trees(key: jax.Array, states: jax.Array, batch: Batch | None) -> Any:
            online, target = self.model.first_weights(jax.random.split(key)[0], states, batch)
            return online, target, optimizer.init(online)

        trees = jax.jit(first_trees)(key, example_states, example_batch)
        self.online, self.target, self.optimizer_state = trees
        self.sync_target()
        self._in_flight: collections.deque[tuple[Any, int]] = collections.deque()
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()

    def use(self, objective: Objective, networks: Networks) -> None:
        """Goes on from the same weights with this objective and these networks."""
        self.model = Model(objective, networks, self._preprocess)
        self._updates = Updates(self.model, self._augment)

    def sync_target(self) -> None:
        # A copy, because each update reuses the memory of the online weights.
        self.target = _copy({name: self.online[name] for name in self.target})

    def update(self, batch: Batch, importance: Any, step: int) -> jax.Array:
        """One update. Returns each row's loss, without waiting for the device."""
        self.online, self.optimizer_state, rows, metrics = self._updates.one(
            *self._state(), batch, importance, np.uint32(step % (1 << 32))
        )
        self._record(metrics, 1)
        losses: jax.Array = rows
        return losses

    @functools.cached_property
    def updates_a_call(self) -> int:
        """How many batches `train` should be given at a time."""
        if self._example is None:
            return 1
        if jax.default_backend() == "cpu":  # where XLA's convolutions are slower inside a loop
            loss = jax.make_jaxpr(self.model.loss)
            program = loss(self.online, self.target, self._example, self._key)
            if jax.lax.conv_general_dilated_p.name in str(program):
                return 1
        size = sum(values.nbytes for values in jax.tree.leaves(self._example))
        return int(max(1, min(_MOST_FUSED, _MOST_FUSED_BYTES // size)))

    def train(self, batches: Batch, steps: range, target_period: int) -> None:
        """One update on each of the stacked `batches`, at these training steps.

        Between two of them, the target is synced if a multiple of `target_period` lies from the
        first up to, but not at, the second. Syncs before and after them are left to the caller.
        """
        if room := max(0, self.updates_a_call - len(steps)):  # so that one shape is compiled
            batches = jax.tree.map(
                lambda x: np.concatenate([x, np.zeros((room, *x.shape[1:]), x.dtype)]), batches
            )
        numbers = (steps.start + steps.step * np.arange(len(batches.actions))).astype(np.uint32)
        periods = (np.asarray(steps) - 1) // target_period
        cuts = (np.flatnonzero(np.diff(periods)) + 1).tolist()
        if cuts:
            batches = jax.device_put(batches)
        for first, stop in zip([0, *cuts], [*cuts, len(steps)], strict=True):
            if first:
                self.sync_target()
            self.online, self.optimizer_state, metrics = self._updates.many(
                *self._state(), batches, numbers, first, stop
            )
            self._record(metrics, stop - first)

    def _state(self) -> tuple[Any, ...]:
        return self.optimizer, self.online, self.optimizer_state, self.target, self._key

    def _record(self, sums: Any, updates: int) -> None:
        self._in_flight.append((sums, updates))
        # JAX would let us run far ahead of the device, and keep every batch until its turn.
        self._collect(leave=_CALLS_IN_FLIGHT)

    def _collect(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            sums, updates = self._in_flight.popleft()
            for name, value in sums.items():
                self._sums[name] += float(np.asarray(value).sum(dtype=np.float64))
                self._counts[name] += updates

    def take_mean_loss(self) -> float | None:
        """The mean loss since the last call."""
        self._collect()
        return self._take("loss") if "loss" in self._counts else None

    def take_metrics(self) -> dict[str, float]:
        """The mean of each of the objective's named metrics since the last call."""
        self._collect()
        return {name: self._take(name) for name in list(self._counts) if name != "loss"}

    def _take(self, name: str) -> float:
        return self._sums.pop(name) / self._counts.pop(name)

    def score(self, batch: Batch, seed: int = 0) -> dict[str, float]:
        """The means over a batch of "loss", "mean_q", "agreement" and the objective's metrics.

        "mean_q" is a state's highest action value, and "agreement" is 1 where that is the
        logged action's. Nothing is updated or augmented.
        """
        means = self.model.score(self.online, self.target, batch, np.uint32(seed % (1 << 32)))
        return {name: float(value) for name, value in means.items()}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model, _copy(self.online))

    def best_action(self, state: Any, seed: int) -> int:
        return int(Snapshot(self.model, self.online).action_values(state[None], seed).argmax())

    def get_arrays(self) -> dict[str, Any]:
        """All that training changes, as plain arrays with names such as "online/params/..."."""
        leaves = jax.tree_util.tree_leaves_with_path(self._trees())
        return {_name(path): np.array(leaf) for path, leaf in leaves}

    def set_arrays(
        self, arrays: Mapping[str, Any], source: object, weights_only: bool = False
    ) -> None:
        def restored(path: Any, leaf: Any) -> Any:
            name = _name(path)
            if weights_only and not name.startswith(("online/", "target/")):
                return leaf
            if name not in arrays or arrays[name].shape != np.shape(leaf):
                raise DatasetError(
                    source,
                    f"it has no array {name} of shape {np.shape(leaf)}",
                    "Use the game, network and optimizer that it was trained with",
                )
            return jnp.array(arrays[name])

        trees = jax.tree_util.tree_map_with_path(restored, self._trees())
        self.online, self.target = trees["online"], trees["target"]
        self.optimizer_state = trees["optimizer"]
        if weights_only and self._example is None:  # `features` may need more than acting does.
            online = {n: jnp.array(arrays[n]) for n in arrays if n.startswith("online/")}
            self.online = traverse_util.unflatten_dict(online, sep="/")["online"]

    def _trees(self) -> dict[str, Any]:
        return {"online": self.online, "target": self.target, "optimizer": self.optimizer_state}


_copy = functools.partial(jax.tree.map, lambda x: jnp.array(np.array(x)))


def _name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="/"))
