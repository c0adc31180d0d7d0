"""The weights of one run, and the updates that change them. It is given its batches."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offline_replay.agents.networks import OfflineNetwork
from offline_replay.agents.objectives import Batch, Objective
from offline_replay.errors import DatasetError

Weights = Any  # a tree of arrays
_UPDATES_IN_FLIGHT = 2


class Learner:
    """Minimises an objective. `key` seeds the weights, and whatever the objective draws."""

    def __init__(
        self,
        objective: Objective,
        network: OfflineNetwork,
        optimizer: optax.GradientTransformation,
        key: jax.Array,
        example_states: Any,
    ) -> None:
        self.objective, self.network, self.optimizer, self._key = objective, network, optimizer, key
        self.online = jax.jit(self._first_weights)(example_states)
        self.optimizer_state = jax.jit(optimizer.init)(self.online)
        self.sync_target()
        self._recent_losses: list[jax.Array] = []
        self._loss_sum, self._loss_count = 0.0, 0

    def _first_weights(self, states: jax.Array) -> Weights:
        key, made = jax.random.split(self._key)[0], {}

        def initialize(*inputs: jax.Array) -> Any:
            output, made["weights"] = self.network.init_with_output(key, *inputs)
            return output

        self.objective.action_values(initialize, states, key)
        return made["weights"]

    def sync_target(self) -> None:
        # A copy, because each update reuses the memory of the online weights.
        self.target = jax.tree.map(lambda x: jnp.array(np.array(x)), self.online)

    def update(self, batch: Batch, importance: Any, step: int) -> jax.Array:
        """One update. Returns each row's loss, without waiting for the device."""
        parts = (self.objective, self.network, self.optimizer)
        state = (self.online, self.optimizer_state, self.target)
        self.online, self.optimizer_state, row_losses = _train_step(
            *parts, *state, batch, importance, self._key, np.uint32(step % (1 << 32))
        )
        self._recent_losses.append(row_losses)
        # JAX would let us run far ahead of the device, in bursts that drain the prefetched batches.
        if len(self._recent_losses) > _UPDATES_IN_FLIGHT:
            self._recent_losses[-1 - _UPDATES_IN_FLIGHT].block_until_ready()
        if len(self._recent_losses) >= 32:  # Reading a loss waits for the device, so do it rarely.
            self._collect_losses()
        return row_losses

    def take_mean_loss(self) -> float | None:
        """The mean loss since the last call."""
        self._collect_losses()
        total, count = self._loss_sum, self._loss_count
        self._loss_sum, self._loss_count = 0.0, 0
        return total / count if count else None

    def _collect_losses(self) -> None:
        self._loss_sum += sum(float(np.asarray(rows).mean()) for rows in self._recent_losses)
        self._loss_count += len(self._recent_losses)
        self._recent_losses.clear()

    def best_action(self, state: Any, seed: int) -> int:
        return int(_best_action(self.objective, self.network, self.online, state, seed))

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

    def _trees(self) -> dict[str, Any]:
        return {"online": self.online, "target": self.target, "optimizer": self.optimizer_state}


def _name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="/"))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def _train_step(
    objective: Objective,
    network: OfflineNetwork,
    optimizer: optax.GradientTransformation,
    online: Weights,
    optimizer_state: optax.OptState,
    target: Weights,
    batch: Batch,
    importance: jax.Array,
    key: jax.Array,
    step: jax.Array,
) -> tuple[Weights, optax.OptState, jax.Array]:
    """One update. Also returns each row's loss."""

    def weighted_loss(weights: Weights) -> tuple[jax.Array, jax.Array]:
        rows = objective.loss(
            functools.partial(network.apply, weights),
            functools.partial(network.apply, target),
            batch,
            jax.random.fold_in(key, step),  # so that a resumed run draws what it would have
        )
        return (importance * rows).mean(), rows

    gradients, row_losses = jax.grad(weighted_loss, has_aux=True)(online)
    changes, optimizer_state = optimizer.update(gradients, optimizer_state, online)
    return optax.apply_updates(online, changes), optimizer_state, row_losses


@functools.partial(jax.jit, static_argnums=(0, 1))
def _best_action(
    objective: Objective, network: OfflineNetwork, weights: Weights, state: jax.Array, seed: int
) -> jax.Array:
    apply = functools.partial(network.apply, weights)
    return objective.action_values(apply, state[None], jax.random.PRNGKey(seed))[0].argmax()
