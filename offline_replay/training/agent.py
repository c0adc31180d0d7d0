"""The one agent behind every baseline."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import gin
import jax
import jax.numpy as jnp
import numpy as np

from offline_replay.adapters.dopamine import compat
from offline_replay.agents.learner import Weights, best_action, train_step
from offline_replay.agents.networks import OfflineNetwork
from offline_replay.agents.objectives import DQN, Batch, Objective
from offline_replay.errors import DatasetError, UsageError

compat.repair()

from dopamine.jax.agents.dqn import dqn_agent  # noqa: E402

_UPDATES_IN_FLIGHT = 2


@gin.configurable(
    module="offline_replay.training.agent", denylist=["num_actions", "summary_writer"]
)
class OfflineAgent(dqn_agent.JaxDQNAgent):
    """Minimises an Objective on fixed data. Its other settings are bound on JaxDQNAgent."""

    observations_follow_data = True

    def __init__(
        self,
        num_actions: int,
        objective: Objective | None = None,
        replay_scheme: str = "uniform",
        summary_writer: Any = None,
    ) -> None:
        self.objective = DQN() if objective is None else objective
        if not isinstance(self.objective, Objective):
            raise UsageError("OfflineAgent.objective needs an objective, as in @CQL().")
        self._replay_scheme = replay_scheme
        network = functools.partial(OfflineNetwork, heads=self.objective.heads)
        super().__init__(num_actions, network=network, summary_writer=summary_writer)
        if "network" in gin.get_bindings(dqn_agent.JaxDQNAgent, resolve_references=False):
            raise UsageError(
                "The baselines do not use JaxDQNAgent.network. Bind OfflineNetwork's "
                "parameters, or train your network with stock/jax_dqn.gin."
            )
        self._recent_losses: list[jax.Array] = []
        self._loss_sum, self._loss_count = 0.0, 0
        self.seed_actions(self._seed)

    def _build_networks_and_optimizer(self) -> None:
        key = jax.random.split(self._rng)[0]

        def first_weights(states: jax.Array) -> Weights:
            made = {}

            def initialize(*inputs: jax.Array) -> Any:
                output, made["weights"] = self.network_def.init_with_output(key, *inputs)
                return output

            self.objective.action_values(initialize, states, key)
            return made["weights"]

        self.online_params = jax.jit(first_weights)(self.state[None])
        self.optimizer = dqn_agent.create_optimizer(self._optimizer_name)
        self.optimizer_state = jax.jit(self.optimizer.init)(self.online_params)
        self._sync_weights()

    def _sync_weights(self) -> None:
        # A copy, because each update reuses the memory of the online weights.
        self.target_network_params = jax.tree.map(
            lambda x: jnp.array(np.array(x)), self.online_params
        )

    def _train_step(self) -> None:
        if self.training_steps % self.update_period == 0:
            self._update()
        if self.training_steps % self.target_update_period == 0:
            self._sync_weights()
        self.training_steps += 1

    def _update(self) -> None:
        rows, drawn = self._replay.sample(with_sample_metadata=True)
        discounts = np.where(rows.is_terminal, 0, self.cumulative_gamma).astype(np.float32)
        self.online_params, self.optimizer_state, row_losses = train_step(
            self.objective,
            self.network_def,
            self.optimizer,
            self.online_params,
            self.optimizer_state,
            self.target_network_params,
            Batch(rows.state, rows.action, rows.reward, discounts, rows.next_state),
            self._replay.importance_weights(drawn),
            self._rng,
            np.uint32(self.training_steps % (1 << 32)),
        )
        if self._replay_scheme == "prioritized":
            self._replay.update(
                drawn.keys, priorities=np.sqrt(np.abs(np.asarray(row_losses)) + 1e-10)
            )
        self._recent_losses.append(row_losses)
        # JAX would let us run far ahead of the device, in bursts that drain the prefetched batches.
        if len(self._recent_losses) > _UPDATES_IN_FLIGHT:
            self._recent_losses[-1 - _UPDATES_IN_FLIGHT].block_until_ready()
        if len(self._recent_losses) >= 32:  # Reading a loss waits for the device, so do it rarely.
            self._collect_losses()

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

    def seed_actions(self, *entropy: int) -> None:
        """Acting has its own generator, so that evaluation never changes what is learnt."""
        self._random = np.random.default_rng(entropy)

    def begin_episode(self, observation: Any) -> int:
        self._reset_state()
        return self.step(0.0, observation)

    def step(self, reward: float, observation: Any) -> int:
        self._record_observation(observation)
        if not self.eval_mode:
            self._train_step()
        if self._random.random() < self.epsilon_eval:
            return int(self._random.integers(self.num_actions))
        seed = int(self._random.integers(1 << 31))
        weights = self.online_params
        return int(best_action(self.objective, self.network_def, weights, self.state, seed))

    def end_episode(self, reward: float, terminal: bool = True) -> None:
        """Nothing is stored."""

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
            return arrays[name] if name == "training_steps" else jnp.array(arrays[name])

        trees = jax.tree_util.tree_map_with_path(restored, self._trees())
        self.online_params, self.target_network_params = trees["online"], trees["target"]
        self.optimizer_state = trees["optimizer"]
        self.training_steps = int(trees["training_steps"])

    def _trees(self) -> dict[str, Any]:
        return {
            "online": self.online_params,
            "target": self.target_network_params,
            "optimizer": self.optimizer_state,
            "training_steps": np.int64(self.training_steps),
        }


def _name(path: Any) -> str:
    """Each entry of a JAX path holds its label under one of three names."""
    kinds = ("key", "name", "idx")
    return "/".join(str(getattr(entry, k)) for entry in path for k in kinds if hasattr(entry, k))
