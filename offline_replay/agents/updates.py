"""The compiled gradient step: once, or many times in one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from offline_replay.agents.batch import Batch
from offline_replay.agents.model import Metrics, Model, Weights

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]  # from states and a key


class Updates:
    """Both calls reuse the memory of the online weights and of the optimizer's state."""

    def __init__(self, model: Model, augment: Augmentation | None) -> None:
        self._model, self._augment = model, augment
        self.one = jax.jit(self._one, static_argnums=0, donate_argnums=(1, 2))
        self.many = jax.jit(self._many, static_argnums=0, donate_argnums=(1, 2))

    def _one(
        self,
        optimizer: optax.GradientTransformation,
        online: Weights,
        optimizer_state: optax.OptState,
        target: Weights,
        key: jax.Array,
        batch: Batch,
        importance: jax.Array | float,
        step: jax.Array,
    ) -> tuple[Weights, optax.OptState, jax.Array, Metrics]:
        """Also returns each row's loss, and the means of the loss and the metrics."""
        key = jax.random.fold_in(key, step)  # so that a resumed run draws what it would have
        if self._augment is not None:
            key, now, then = jax.random.split(key, 3)
            batch = batch._replace(
                states=self._augment(batch.states, now),
                next_states=self._augment(batch.next_states, then),
            )

        def weighted_loss(weights: Weights) -> tuple[jax.Array, Any]:
            rows, metrics = self._model.loss(weights, target, batch, key)
            return (importance * rows).mean(), (rows, metrics)

        gradients, (rows, metrics) = jax.grad(weighted_loss, has_aux=True)(online)
        changes, optimizer_state = optimizer.update(gradients, optimizer_state, online)
        metrics = metrics | {"loss": rows.mean()}
        return optax.apply_updates(online, changes), optimizer_state, rows, metrics

    def _many(
        self,
        optimizer: optax.GradientTransformation,
        online: Weights,
        optimizer_state: optax.OptState,
        target: Weights,
        key: jax.Array,
        batches: Batch,
        steps: jax.Array,
        first: int,
        stop: int,
    ) -> tuple[Weights, optax.OptState, Metrics]:
        """Updates on `batches[first:stop]`. The metrics of the other batches are 0."""

        def update(place: Any, online: Weights, optimizer_state: optax.OptState) -> Any:
            batch = jax.tree.map(lambda values: values[place], batches)
            return self.one(
                optimizer, online, optimizer_state, target, key, batch, 1.0, steps[place]
            )

        def body(place: Any, carried: Any) -> Any:
            online, optimizer_state, _, metrics = update(place, *carried[:2])
            logged = {name: carried[2][name].at[place].set(metrics[name]) for name in metrics}
            return online, optimizer_state, logged

        names = jax.eval_shape(update, first, online, optimizer_state)[3]
        start = (online, optimizer_state, {name: jnp.zeros(len(steps)) for name in names})
        end: tuple[Weights, optax.OptState, Metrics] = jax.lax.fori_loop(first, stop, body, start)
        return end
