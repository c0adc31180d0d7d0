"""The learner in the shape of a Dopamine agent, so that Dopamine's gin names configure it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import gin
import numpy as np

from offline_replay.adapters.dopamine import agent_buffer, compat
from offline_replay.adapters.dopamine.wrapped_buffer import Offline
from offline_replay.agents.learner import Learner
from offline_replay.agents.networks import OfflineNetwork
from offline_replay.agents.objectives import DQN, Batch, Objective
from offline_replay.errors import UsageError

compat.repair()

from dopamine.jax.agents.dqn import dqn_agent  # noqa: E402


def _of_learner(name: str) -> Any:
    return property(
        lambda agent: getattr(agent.learner, name),
        lambda agent, value: setattr(agent.learner, name, value),
    )


@gin.configurable(
    module="offline_replay.training.agent", denylist=["num_actions", "summary_writer", "offline"]
)
class OfflineAgent(dqn_agent.JaxDQNAgent):
    """Minimises an Objective on fixed data. Its other settings are bound on JaxDQNAgent."""

    observations_follow_data = True
    online_params, target_network_params = _of_learner("online"), _of_learner("target")
    optimizer, optimizer_state = _of_learner("optimizer"), _of_learner("optimizer_state")

    def __init__(
        self,
        num_actions: int,
        objective: Objective | None = None,
        replay_scheme: str = "uniform",
        summary_writer: Any = None,
        offline: Offline | None = None,
    ) -> None:
        self.objective = DQN() if objective is None else objective
        if not isinstance(self.objective, Objective):
            raise UsageError("OfflineAgent.objective needs an objective, as in @CQL().")
        self.offline = offline
        self._scheme = self._replay_scheme = replay_scheme
        network = functools.partial(OfflineNetwork, heads=self.objective.heads)
        seed = agent_buffer.seed_for(offline)
        super().__init__(num_actions, network=network, summary_writer=summary_writer, seed=seed)
        if "network" in gin.get_bindings(dqn_agent.JaxDQNAgent, resolve_references=False):
            raise UsageError(
                "The baselines do not use JaxDQNAgent.network. Bind OfflineNetwork's "
                "parameters, or train your network with stock/jax_dqn.gin."
            )
        self.seed_actions(self._seed)

    def _build_replay_buffer(self) -> Any:
        self._replay_scheme = self._scheme  # JaxDQNAgent.__init__ has just reset it to uniform.
        return agent_buffer.jax_replay_for(self, self.offline)

    def _build_networks_and_optimizer(self) -> None:
        optimizer, states = dqn_agent.create_optimizer(self._optimizer_name), self.state[None]
        self.learner = Learner(self.objective, self.network_def, optimizer, self._rng, states)

    def _sync_weights(self) -> None:
        self.learner.sync_target()

    def _train_step(self) -> None:
        if self.training_steps % self.update_period == 0:
            self._update()
        if self.training_steps % self.target_update_period == 0:
            self._sync_weights()
        self.training_steps += 1

    def _update(self) -> None:
        rows, drawn = self._replay.sample(with_sample_metadata=True)
        discounts = np.where(rows.is_terminal, 0, self.cumulative_gamma).astype(np.float32)
        batch = Batch(rows.state, rows.action, rows.reward, discounts, rows.next_state)
        importance = self._replay.importance_weights(drawn)
        losses = self.learner.update(batch, importance, self.training_steps)
        if self._replay_scheme == "prioritized":
            self._replay.update(drawn.keys, priorities=np.sqrt(np.abs(np.asarray(losses)) + 1e-10))

    def take_mean_loss(self) -> float | None:
        """The mean loss since the last call."""
        return self.learner.take_mean_loss()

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
        return self.learner.best_action(self.state, int(self._random.integers(1 << 31)))

    def end_episode(self, reward: float, terminal: bool = True) -> None:
        """Nothing is stored."""

    def get_arrays(self) -> dict[str, Any]:
        """All that training changes, as plain arrays with names such as "online/params/..."."""
        return self.learner.get_arrays() | {"training_steps": np.array(self.training_steps)}

    def set_arrays(
        self, arrays: Mapping[str, Any], source: object, weights_only: bool = False
    ) -> None:
        self.learner.set_arrays(arrays, source, weights_only)
        if not weights_only:
            self.training_steps = int(arrays["training_steps"])
