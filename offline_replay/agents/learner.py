"""The training step and the choice of action that every baseline shares."""

from __future__ import annotations

import functools
from typing import Any

import jax
import optax

from offline_replay.agents.networks import OfflineNetwork
from offline_replay.agents.objectives import Batch, Objective

Weights = Any  # a tree of arrays


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def train_step(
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
def best_action(
    objective: Objective, network: OfflineNetwork, weights: Weights, state: jax.Array, seed: int
) -> jax.Array:
    apply = functools.partial(network.apply, weights)
    return objective.action_values(apply, state[None], jax.random.PRNGKey(seed))[0].argmax()
