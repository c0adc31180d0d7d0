"""Fills an ordinary online Dopamine buffer, TensorFlow's or JAX's, with logged steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_replay.dataset.action_sets import ActionSet
from offline_replay.dataset.episode import Episode
from offline_replay.dataset.selection import Selection
from offline_replay.errors import UsageError, warn
from offline_replay.system.arrays import Array
from offline_replay.system.progress import progress_bar

_FRAMES_AT_A_TIME = 512


def fill_replay_buffer(
    target: Any, dataset: Selection, *, priority: float | None = None, clip_rewards: bool = False
) -> int:
    """Adds every step of a dataset to an online agent's buffer, and returns how many.

    Episodes go in as if the agent had played them. A cut ends one as a time-out does.

    Args:
        target: A stock TensorFlow or JAX agent, or its buffer.
        dataset: Any selection of one game.
        priority: For a prioritized buffer. The default is its highest so far.
        clip_rewards: Clips rewards to [-1, 1], as Dopamine's runner does.
    """
    buffer = getattr(target, "_replay", target)
    buffer = getattr(buffer, "memory", buffer)
    episodes = list(dataset.episodes)
    if not episodes:
        raise UsageError("The selection is empty, so there is nothing to add.")
    if len(games := sorted({str(episode.game) for episode in episodes})) > 1:
        raise UsageError(f"An online buffer serves one game, not {', '.join(games)}. Select one.")
    sink: _TensorFlowSink | _JaxSink
    if hasattr(buffer, "_transition_accumulator"):
        sink = _JaxSink(buffer, target, priority)
    elif hasattr(buffer, "_next_experience_is_episode_start") and not hasattr(buffer, "dataset"):
        sink = _TensorFlowSink(buffer, priority)
    else:
        raise UsageError(f"{type(buffer).__name__} is not one of Dopamine's online replay buffers.")
    if sink.episode_is_open:
        raise UsageError("The buffer is in the middle of an episode. Fill it between episodes.")
    actions = ActionSet(episodes)
    _check_fit(sink, dataset, episodes, actions, getattr(target, "num_actions", None))
    with progress_bar("Filling the buffer", len(dataset), "step") as bar:
        for episode in episodes:
            rewards = episode.rewards.clip(-1, 1) if clip_rewards else episode.rewards
            extras = episode.extras
            rows = zip(_frames(episode), actions.actions_of(episode), rewards, strict=True)
            for step, (frame, action, reward) in enumerate(rows):
                last = step == len(episode) - 1
                frame = frame.reshape(frame.shape if sink.shape is None else sink.shape)
                more = [extras[name][step] for name in sink.extras]
                sink.add([frame, action, reward, last and episode.terminated, *more], last)
            bar.update(len(episode))
    return len(dataset)


class _TensorFlowSink:
    def __init__(self, buffer: Any, priority: float | None) -> None:
        self._buffer = buffer
        self._priority = _priority(getattr(buffer, "sum_tree", None), priority)
        self.shape, self.dtype = buffer._observation_shape, buffer._observation_dtype
        self.extras = [element.name for element in buffer._extra_storage_types]
        self.capacity, self.padding = buffer._replay_capacity, buffer._stack_size - 1
        self.episode_is_open = not buffer._next_experience_is_episode_start

    def add(self, step: list[Any], last: bool) -> None:
        self._buffer.add(*step, priority=self._priority, episode_end=last)


class _JaxSink:
    def __init__(self, buffer: Any, agent: Any, priority: float | None) -> None:
        from dopamine.jax.replay_memory.elements import TransitionElement

        self._buffer, self._element = buffer, TransitionElement
        self._priority = _priority(
            getattr(buffer._sampling_distribution, "_sum_tree", None), priority
        )
        # This buffer takes any observation, so only an agent can say what it has to be.
        self.shape = getattr(agent, "observation_shape", None)
        self.dtype = getattr(agent, "observation_dtype", None)
        self.extras: list[str] = []
        self.capacity, self.padding = buffer._max_capacity, 0
        self.episode_is_open = bool(getattr(buffer._transition_accumulator, "_trajectory", ()))

    def add(self, step: list[Any], last: bool) -> None:
        frame, action, reward, terminal = step
        element = self._element(np.array(frame, self.dtype), action, reward, terminal, last)
        self._buffer.add(element, priority=self._priority)


def _priority(sum_tree: Any, chosen: float | None) -> float | None:
    if sum_tree is None and chosen is not None:
        raise UsageError("priority was given, but this buffer is not prioritized.")
    if chosen is not None and not 0 < chosen < math.inf:
        raise UsageError(f"priority must be above 0, not {chosen!r}.")
    return None if sum_tree is None else float(chosen or sum_tree.max_recorded_priority)


def _check_fit(
    sink: _TensorFlowSink | _JaxSink,
    dataset: Selection,
    episodes: list[Episode],
    actions: ActionSet,
    num_actions: int | None,
) -> None:
    """Everything is checked first, since nothing can be taken out of a buffer again."""
    columns = dataset.columns
    if lacking := [name for name in ("observation", "reward", *sink.extras) if name not in columns]:
        raise UsageError(f"The buffer needs a {lacking[0]} column, which the dataset lacks.")
    shape, dtype = columns["observation"]
    same_shape = sink.shape is None or _squeezed(sink.shape) == _squeezed(shape)
    if not same_shape or not np.can_cast(dtype, sink.dtype or dtype, "same_kind"):
        raise UsageError(
            f"The dataset's observations are {dtype} {shape}, and the buffer takes "
            f"{np.dtype(sink.dtype or dtype)} {sink.shape}."
        )
    highest = max(actions.actions_of(episode).max() for episode in episodes)
    if num_actions is not None and highest >= num_actions:
        raise UsageError(f"The dataset has action {highest}, and the agent has {num_actions} only.")
    rows = len(dataset) + sink.padding * len(episodes)
    if rows > sink.capacity:
        warn(f"The buffer holds {sink.capacity:,} of these {rows:,} rows, so the first drop out.")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _frames(episode: Episode) -> Iterator[Array]:
    for start in range(0, len(episode), _FRAMES_AT_A_TIME):
        yield from episode.frames(start, start + _FRAMES_AT_A_TIME)
