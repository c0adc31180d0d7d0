"""Gives any stock agent, or a subclass, our buffer in place of its own.

Dopamine's JAX agents have no place for another buffer, and its TensorFlow agents have two, one
of which they silently discard. So `install` wraps the constructors of the base classes. They
work as before unless our runner is building the agent or a `wrapped_memory` binding names our
buffer.
"""

# ruff: noqa: E402
from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from offline_replay.adapters.dopamine import compat
from offline_replay.adapters.dopamine.fixed_replay_buffer import FixedReplayBuffer
from offline_replay.adapters.dopamine.jax_replay import JaxReplay
from offline_replay.adapters.dopamine.prioritized_buffer import PrioritizedFixedReplayBuffer
from offline_replay.adapters.dopamine.wrapped_buffer import (
    Offline,
    WrappedFixedReplayBuffer,
    bindings_of,
    current_offline,
    require_settings,
)
from offline_replay.errors import OfflineReplayError, UsageError, warn

compat.repair()

import tensorflow as tf
from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent
from dopamine.jax.agents.implicit_quantile.implicit_quantile_agent import JaxImplicitQuantileAgent
from dopamine.jax.replay_memory.replay_buffer import ReplayBuffer
from dopamine.tf.agents.dqn.dqn_agent import DQNAgent
from dopamine.tf.agents.implicit_quantile.implicit_quantile_agent import ImplicitQuantileAgent
from dopamine.tf.agents.rainbow.rainbow_agent import RainbowAgent
from dopamine.tf.replay_memory.circular_replay_buffer import WrappedReplayBuffer
from dopamine.tf.replay_memory.prioritized_replay_buffer import (
    OutOfGraphPrioritizedReplayBuffer,
    WrappedPrioritizedReplayBuffer,
)

_WRAPPERS = (WrappedFixedReplayBuffer, WrappedPrioritizedReplayBuffer, WrappedReplayBuffer)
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
        wanted = offline is not None or _binds_our_buffer()
        acts_only = offline is not None and offline.observations is not None
        if not wanted or not (acts_only or type(agent)._build_replay_buffer in _STOCK_BUILDERS):
            replay = own_builder(use_staging)  # A subclass may build our buffer in its own way.
        if wanted and not isinstance(getattr(replay, "memory", None), FixedReplayBuffer):
            replay = _wrapper_with_ops(agent)
        if isinstance(memory := getattr(replay, "memory", None), FixedReplayBuffer):
            _prepare(agent, memory)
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
        raise _other_shape(agent, shape)
    agent.observation_shape, agent.state = shape, np.zeros((1, *shape, agent.stack_size))
    agent.state_ph = tf.compat.v1.placeholder(agent.observation_dtype, agent.state.shape)


def _wrapper_with_ops(agent: Any) -> Any:
    dtype = agent.observation_dtype
    try:
        return _wrapper(WrappedFixedReplayBuffer, agent, observation_dtype=dtype.as_numpy_dtype)
    except OfflineReplayError as error:
        if "observation_dtype" not in str(error) or not dtype.is_integer:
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
    if offline is None and not _binds_our_buffer():
        init(agent, *args, **kwargs)
        return
    if offline and kwargs.get("seed") is None:
        seed = copy.deepcopy(bindings_of(JaxDQNAgent).get("seed"))
        kwargs["seed"] = offline.seed if seed is None else seed
    scheme = getattr(agent, "_replay_scheme", "uniform")

    def build() -> JaxReplay:
        agent._replay_scheme = scheme  # JaxDQNAgent.__init__ has just reset it to uniform.
        memory = _wrapper(_WithoutOps, agent).memory
        shape = memory._observation_shape
        follows = getattr(agent, "observations_follow_data", False)
        if not follows and np.prod(shape) != np.prod(agent.observation_shape):
            raise _other_shape(agent, shape)
        agent.observation_shape, agent.observation_dtype = shape, memory._observation_dtype
        agent.state = np.zeros((*shape, agent.stack_size), memory._observation_dtype)
        if isinstance(memory, FixedReplayBuffer):
            _prepare(agent, memory)
        return JaxReplay(memory)

    agent._build_replay_buffer = build
    init(agent, *args, **kwargs)
    del agent._build_replay_buffer


class _WithoutOps(WrappedFixedReplayBuffer):
    """Lets JAX agents obey the wrapper's gin bindings."""

    def create_sampling_ops(self, use_staging: bool) -> None:
        pass


def _wrapper(wrapper: type[WrappedFixedReplayBuffer], agent: Any, **settings: Any) -> Any:
    """The buffer takes its stack, horizon, gamma and kind from the agent."""
    settings |= _agent_settings(agent)
    offline = current_offline.get()
    if offline is not None and offline.observations is not None:
        shape, dtype = offline.observations
        empty = OutOfGraphPrioritizedReplayBuffer(
            observation_shape=shape,
            replay_capacity=agent.stack_size + agent.update_horizon,
            batch_size=2,
            **{"observation_dtype": dtype} | settings,
        )
        replay = object.__new__(wrapper)
        replay._wrap(empty, use_staging=False)
        return replay

    buffers = (*_WRAPPERS, ReplayBuffer, OutOfGraphPrioritizedReplayBuffer)
    sizes: set[Any] = {copy.deepcopy(bindings_of(b).get("batch_size")) for b in buffers}
    if len(sizes := sizes - {None}) > 1:
        raise UsageError(f"batch_size is bound to both {min(sizes)} and {max(sizes)}. Keep one.")
    reference = next(iter(_bound_memories(agent)), None)
    kind: Any = reference.configurable.wrapper if reference else FixedReplayBuffer
    if kind is FixedReplayBuffer and _is_prioritized(agent):
        kind = PrioritizedFixedReplayBuffer
    with gin.config_scope(reference.scopes if reference else gin.current_scope()):
        return wrapper(wrapped_memory=kind, batch_size=next(iter(sizes), None), **settings)


def _bound_memories(agent: Any = None) -> list[Any]:
    """References that any wrapper's `wrapped_memory` is bound to, this agent's wrapper first."""
    fixed, prioritized, plain = _WRAPPERS
    order = _WRAPPERS if _is_prioritized(agent) else (fixed, plain, prioritized)
    references = (bindings_of(wrapper).get("wrapped_memory") for wrapper in order)
    return [r for r in references if isinstance(r, gin.config.ConfigurableReference)]


def _binds_our_buffer() -> bool:
    for reference in _bound_memories():
        kind = reference.configurable.wrapper
        if not inspect.isclass(kind):  # Only its result shows what a function builds.
            kind = type(copy.deepcopy(reference))
        if issubclass(kind, FixedReplayBuffer):
            return True
    return False


def _is_prioritized(agent: Any) -> bool:
    scheme = getattr(agent, "_replay_scheme", "uniform")
    if scheme not in ("uniform", "prioritized"):
        raise UsageError(f"replay_scheme must be 'uniform' or 'prioritized', not {scheme!r}.")
    return bool(scheme == "prioritized")


def _agent_settings(agent: Any) -> dict[str, Any]:
    return {name: getattr(agent, name) for name in ("stack_size", "update_horizon", "gamma")}


def _prepare(agent: Any, memory: FixedReplayBuffer) -> None:
    name = type(agent).__name__
    require_settings(memory, _agent_settings(agent), name)
    if memory._dataset is None:
        raise UsageError(f"The buffer of {name} has no data. Bind FixedReplayBuffer.data_dir.")
    has_priorities = isinstance(memory, PrioritizedFixedReplayBuffer)
    if _never_sets_priorities(agent):
        owner = RainbowAgent if isinstance(agent, DQNAgent) else JaxImplicitQuantileAgent
        if bindings_of(owner).get("replay_scheme") == "prioritized":
            raise UsageError(
                f"{name} accepts replay_scheme 'prioritized' but never sets a priority. "
                "Bind replay_scheme = 'uniform'."
            )
    elif _is_prioritized(agent) and not has_priorities:
        raise UsageError(
            f"{name} has replay_scheme 'prioritized', but {type(memory).__name__} keeps no "
            "priorities. Use PrioritizedFixedReplayBuffer, or bind replay_scheme = 'uniform'."
        )
    elif has_priorities and not _is_prioritized(agent):
        warn(f"{name} does not have replay_scheme 'prioritized', so it will set no priorities.")
    # Agents skip training, silently, until add_count passes this. Fixed data never grows.
    agent.min_replay_history = -1
    if (offline := current_offline.get()) is not None and offline.check is not None:
        offline.check(memory)


def _never_sets_priorities(agent: Any) -> bool:
    if isinstance(agent, ImplicitQuantileAgent):
        return bool(type(agent)._build_train_op is ImplicitQuantileAgent._build_train_op)
    return bool(type(agent)._train_step is JaxImplicitQuantileAgent._train_step)


def _other_shape(agent: Any, shape: tuple[int, ...]) -> UsageError:
    return UsageError(
        f"{type(agent).__name__} has observation_shape {agent.observation_shape}, but the data "
        f"has {shape}. Bind the agent's observation_shape, and a network to suit."
    )
