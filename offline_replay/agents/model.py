"""An objective with its networks, as pure functions of the weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from offline_replay.agents.batch import Batch
from offline_replay.agents.objective import Network, Objective
from offline_replay.errors import UsageError

Weights = Any  # a tree of arrays: one module's variables, or several modules' by name
Networks: TypeAlias = nn.Module | Mapping[str, nn.Module]
Metrics = dict[str, jax.Array]
_ONLY = ""  # stands for the name of an objective's only network
_OUR_METRICS = ("loss", "mean_q", "agreement")


class Transposed(NamedTuple):
    """A matrix of weights as it is stored for acting. XLA folds its way back into the product."""

    matrix: jax.Array


class Model:
    """Each instance compiles its own code, so that none runs with another's settings."""

    def __init__(
        self,
        objective: Objective,
        networks: Networks,
        preprocess: Callable[[jax.Array], jax.Array] | None = None,
    ) -> None:
        self.objective, self.networks, self._preprocess = objective, networks, preprocess
        self._name = type(objective).__name__
        self._is_single = not isinstance(networks, Mapping)
        self._modules = dict(networks) if isinstance(networks, Mapping) else {_ONLY: networks}
        are_modules = all(isinstance(module, nn.Module) for module in self._modules.values())
        are_named = self._is_single or all(str(name).isidentifier() for name in self._modules)
        if not (self._modules and are_modules and are_named):
            raise UsageError(
                f"{self._name}.networks must return a Flax module, or a dict of them such as "
                f"{{'q': OfflineNetwork(num_actions), 'policy': Yours()}}, not {networks!r:.200}."
            )
        self.action_values = jax.jit(self._action_values)
        self.features = jax.jit(self._features)
        self.score = jax.jit(self._score)

    def first_weights(
        self, key: jax.Array, states: jax.Array, batch: Batch | None
    ) -> tuple[Weights, Weights]:
        """The online and target weights of all that acting and, given a batch, the loss call."""
        made: dict[str, Any] = {}
        targeted = set()

        def initialize(name: str, is_target: bool, *inputs: Any, **options: Any) -> Any:
            place = list(self._modules).index(name)
            keys = options.pop("rngs", {}) | {
                "params": jax.random.fold_in(key, place) if place else key
            }
            output, made[name] = self._modules[name].apply(
                made.get(name, {}), *inputs, rngs=keys, mutable=nn.DenyList("intermediates"),
                **options,
            )  # fmt: skip
            if others := sorted(made[name].keys() - {"params"}):
                raise UsageError(
                    f"A network of {self._name} keeps {others[0]}, but the learner trains only "
                    "params. Use a layer with no state, such as LayerNorm in place of BatchNorm."
                )
            if is_target:
                targeted.add(name)
            return output

        online, target = (
            Network({name: functools.partial(initialize, name, flag) for name in self._modules})
            for flag in (False, True)
        )
        self._values(online, states, key)
        if batch is not None:
            self._loss(online, target, batch, key)
        if self._is_single:
            return made.get(_ONLY, {}), made.get(_ONLY, {})
        return made, {name: made[name] for name in targeted}

    def loss(
        self, online: Weights, target: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Each row's loss, and the mean of each of the objective's metrics."""
        return self._loss(self._bind(online), self._bind(target), batch, key)

    def _bind(self, weights: Weights) -> Network:
        by_name = {_ONLY: weights} if self._is_single else weights
        modules = self._modules.items()
        return Network({n: functools.partial(m.apply, by_name.get(n, {})) for n, m in modules})

    def _inputs(self, states: jax.Array) -> jax.Array:
        if self._preprocess is None:
            return states
        try:
            # As floats, so that no network scales them again.
            return jnp.asarray(self._preprocess(states), jnp.float32)
        except jax.errors.JAXTypeError as error:
            raise UsageError(
                "preprocess_fn is compiled with the network, so write it with jax.numpy."
            ) from error

    def _values(self, network: Network, states: jax.Array, key: jax.Array) -> jax.Array:
        values = self.objective.action_values(network, self._inputs(states), key)
        if not isinstance(values, jax.Array) or values.ndim != 2 or len(values) != len(states):
            raise UsageError(
                f"{self._name}.action_values must give an array of shape (batch, actions), but "
                f"for a batch of {len(states)} it gave {_shapes(values)}. Define it to suit "
                "your network, which is called with a whole batch."
            )
        return values

    def _loss(
        self, online: Network, target: Network, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        states, next_states = self._inputs(batch.states), self._inputs(batch.next_states)
        batch = batch._replace(states=states, next_states=next_states)
        given: Any = self.objective.loss(online, target, batch, key)
        is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
        rows, metrics = given if is_pair else (given, {})
        count = len(states)
        if not isinstance(rows, jax.Array) or rows.shape not in ((count,), (count, 1), ()):
            raise UsageError(
                f"{self._name}.loss must return one value for each of the batch's {count} rows, "
                f"or those and a dict of metrics, but it returned {_shapes(given)}. Note that "
                "OfflineNetwork's values have the shape (batch, actions, heads)."
            )
        for name, value in metrics.items():
            if not isinstance(name, str) or name in _OUR_METRICS:
                raise UsageError(
                    f"{self._name} cannot name a metric {name!r}. Use text other than "
                    f"{', '.join(_OUR_METRICS)}, which the learner reports itself."
                )
            if not isinstance(value, (jax.Array, np.ndarray, np.generic, int, float)):
                raise UsageError(f"The metric {name!r} must be a number or an array of numbers.")
        means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
        return (rows.reshape(count) if rows.ndim else rows), means

    def _action_values(self, weights: Weights, states: jax.Array, seeds: jax.Array) -> jax.Array:
        weights = jax.tree.map(
            lambda leaf: leaf.matrix.T if isinstance(leaf, Transposed) else leaf,
            weights,
            is_leaf=lambda node: isinstance(node, Transposed),
        )

        def of_row(state: jax.Array, seed: jax.Array) -> jax.Array:
            digest = state.astype(jnp.float32).view(jnp.uint32).sum()
            key = jax.random.fold_in(jax.random.PRNGKey(seed), digest)
            return self._values(self._bind(weights), state[None], key)[0]

        return jax.vmap(of_row)(states, seeds)

    def _features(self, weights: Weights, states: jax.Array) -> jax.Array:
        return self.objective.features(self._bind(weights), self._inputs(states))

    def _score(self, online: Weights, target: Weights, batch: Batch, seed: jax.Array) -> Metrics:
        loss_key, acting_key = jax.random.split(jax.random.PRNGKey(seed))
        rows, metrics = self.loss(online, target, batch, loss_key)
        values = self._values(self._bind(online), batch.states, acting_key)
        agrees = values.argmax(axis=1) == batch.actions
        ours = (rows.mean(), values.max(axis=1).mean(), agrees.mean())
        return dict(zip(_OUR_METRICS, ours, strict=True)) | metrics


def _shapes(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"shape {jnp.shape(leaf)}", tree))
