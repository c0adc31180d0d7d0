"""Gives any stock agent, or a subclass, our buffer in place of its own.

Dopamine's JAX agents have no place for another buffer, and its TensorFlow agents have two, one
of which they silently discard. So `install` wraps the constructors of the base classes. They
work as before unless our runner is building the agent or a `wrapped_memory` binding names our
buffer.
"""

# ruff: noqa: E402
from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_replay.adapters.dopamine import agent_buffer, compat
from offline_replay.adapters.dopamine.fixed_replay_buffer import FixedReplayBuffer
from offline_replay.adapters.dopamine.jax_replay import JaxReplay
from offline_replay.adapters.dopamine.wrapped_buffer import (
    Offline,
    WrappedFixedReplayBuffer,
    current_offline,
    require_settings,
)
from offline_replay.errors import DtypeError, UsageError

compat.repair()

import tensorflow as tf
from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent
from dopamine.tf.agents.dqn.dqn_agent import DQNAgent
from dopamine.tf.agents.rainbow.rainbow_agent import RainbowAgent

_STOCK_BUILDERS = (DQNAgent._build_replay_buffer, RainbowAgent._build_replay_buffer)


@functools.cache
def install() -> None:
    for kind, hook in ((JaxDQNAgent, _init_jax), (DQNAgent, _init_tf), (RainbowAgent, _repair_tf)):
        kind.__init__ = _through(hook, kind.__init__)


def build_offline(offline: Offline, create_agent: Callable[[], Any]) -> Any:
    """Calls `create_agent`, which may build any Dopamine agent, and makes that agent offline."""
    install()
    compat.forget_tensorflow_agents()
    token = current_offline.set(offline)
    try:
        agent = create_agent()
    finally:
        current_offline.reset(token)
    if offline.observations is None and not isinstance(memory_of(agent), FixedReplayBuffer):
        raise UsageError(
            f"{type(agent).__name__} has a replay buffer of its own, so it would never see the "
            "data. Derive it from DQNAgent or JaxDQNAgent, and leave its _replay as they set it."
        )
    return agent


def memory_of(agent: Any) -> Any:
    return getattr(getattr(agent, "_replay", None), "memory", None)


def _through(hook: Callable[..., None], init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def hooked(agent: Any, *args: Any, **kwargs: Any) -> None:
        hook(agent, init, args, kwargs)

    return hooked


def _repair_tf(agent: Any, init: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    compat.repair_tensorflow_agents()
    init(agent, *args, **kwargs)


def _init_tf(agent: Any, init: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    compat.repair_tensorflow_agents()
    offline, own_builder = current_offline.get(), agent._build_replay_buffer
    if offline is not None:
        compat.seed_tensorflow_agents(offline.seed)

    def build(use_staging: bool) -> Any:
        replay: Any = None
        wanted = offline is not None or agent_buffer.binds_our_buffer()
        acts_only = offline is not None and offline.observations is not None
        if not wanted or not (acts_only or type(agent)._build_replay_buffer in _STOCK_BUILDERS):
            replay = own_builder(use_staging)  # A subclass may build our buffer in its own way.
        if wanted and not isinstance(getattr(replay, "memory", None), FixedReplayBuffer):
            replay = _wrapper(agent, offline)
        if isinstance(memory := getattr(replay, "memory", None), FixedReplayBuffer):
            agent_buffer.prepare(agent, memory, offline)
            require_settings(memory, {"batch_size": replay.batch_size}, type(replay).__name__)
        if wanted or isinstance(memory, FixedReplayBuffer):
            _follow_shape(agent, replay.memory._observation_shape)
        return replay

    agent._build_replay_buffer = build
    init(agent, *args, **kwargs)
    del agent._build_replay_buffer


def _follow_shape(agent: Any, shape: tuple[int, ...]) -> None:
    """Dopamine's gin files give CartPole the shape (4, 1), and its recordings have (4,)."""
    if shape == agent.observation_shape:
        return
    if [n for n in shape if n != 1] != [n for n in agent.observation_shape if n != 1]:
        raise agent_buffer.other_shape(agent, shape)
    agent.observation_shape, agent.state = shape, np.zeros((1, *shape, agent.stack_size))
    agent.state_ph = tf.compat.v1.placeholder(agent.observation_dtype, agent.state.shape)


def _wrapper(agent: Any, offline: Offline | None) -> Any:
    dtype = agent.observation_dtype
    try:
        memory = agent_buffer.buffer_for(agent, offline, observation_dtype=dtype.as_numpy_dtype)
        return WrappedFixedReplayBuffer(wrapped_memory=memory, batch_size=memory._batch_size)
    except DtypeError as error:
        if error.column != "observation" or not dtype.is_integer:
            raise
        # The buffer names its own argument, but here the agent sets that.
        owner = "RainbowAgent" if isinstance(agent, RainbowAgent) else "DQNAgent"
        raise UsageError(
            f"{type(agent).__name__} has observation_dtype {dtype.name}, which cannot hold the "
            f"data's observations. Bind {owner}.observation_dtype = %tf.float32, after "
            "import gin.tf.external_configurables."
        ) from error


def _init_jax(agent: Any, init: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    offline = current_offline.get()
    is_served = getattr(agent, "offline", None) is not None  # our own agent is handed its data
    if is_served or (offline is None and not agent_buffer.binds_our_buffer()):
        init(agent, *args, **kwargs)
        return
    if offline and kwargs.get("seed") is None:
        kwargs["seed"] = agent_buffer.seed_for(offline)
    scheme = getattr(agent, "_replay_scheme", "uniform")

    def build() -> JaxReplay:
        agent._replay_scheme = scheme  # JaxDQNAgent.__init__ has just reset it to uniform.
        return agent_buffer.jax_replay_for(agent, offline)

    agent._build_replay_buffer = build
    init(agent, *args, **kwargs)
    del agent._build_replay_buffer
