"""The Ensemble-DQN of batch_rl's multi_head_dqn.gin (Agarwal, Schuurmans and Norouzi, 2020)."""

import dataclasses

import gin
import jax

from offline_replay.agents import losses
from offline_replay.agents.batch import Batch
from offline_replay.agents.objective import Network
from offline_replay.agents.objectives import REM


@gin.configurable(module="offline_replay")
@dataclasses.dataclass(frozen=True)
class Ensemble(REM):
    """REM's heads without the mixing: each is a DQN with a target of its own."""

    loss_type = "huber"

    def loss(self, online: Network, target: Network, batch: Batch, key: jax.Array) -> jax.Array:
        def of_head(q: jax.Array, next_q: jax.Array) -> jax.Array:
            steps = batch.actions, batch.rewards, batch.discounts
            return losses.td(q, *steps, next_q, self.loss_type)

        heads = online(batch.states).values, target(batch.next_states).values
        return jax.vmap(of_head, in_axes=2)(*heads).mean(axis=0)
