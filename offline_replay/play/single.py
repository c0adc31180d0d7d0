"""One environment with Gymnasium's interface, for loops that users write themselves."""

from __future__ import annotations

import os
from typing import Any

import gymnasium
import numpy as np

from offline_replay.errors import UsageError, require_positive
from offline_replay.play import environments
from offline_replay.play.atari import Preprocessing
from offline_replay.play.environments import Environment, Task
from offline_replay.play.playing import (
    EVALUATING,
    MAX_STEPS,
    Rules,
    Stack,
    episode_seeds,
    require_play_settings,
)
from offline_replay.system.arrays import Array


def make_environment(
    game: str,
    *,
    seed: int | None = None,
    stack_size: int | None = None,
    channels_first: bool = False,
    full_action_set: bool = False,
    sticky_actions: bool | None = None,
    rom: str | os.PathLike[str] | None = None,
    max_steps_per_episode: int = MAX_STEPS,
) -> gymnasium.Env[Any, Any]:
    """A Gymnasium environment whose observations are states, as sampled and as `evaluate` gives.

    Rewards are not clipped, and `render()` returns an RGB picture.

    Args:
        game: An ALE game or a Gymnasium id.
        seed: As for `reset(seed=...)`. The episodes that follow are those of `evaluate`.
        stack_size: How many observations make a state. The default is 4 on Atari, and otherwise 1.
        channels_first: Puts the stack's axis first in a state.
        full_action_set: Whether actions are numbered in ALE's full set of 18.
        sticky_actions: Whether Atari repeats the last action a quarter of the time, as by default.
        rom: A ROM file to play, in place of ALE's.
        max_steps_per_episode: An episode is truncated after this many steps.

    Example:
        environment = make_environment("Pong")
        state, info = environment.reset(seed=0)
        state, reward, terminated, truncated, info = environment.step(1)
    """
    task = Task.named(game, full_action_set)
    stack_size = (4 if task.is_atari else 1) if stack_size is None else stack_size
    require_positive(max_steps_per_episode=max_steps_per_episode)
    seed = int(np.random.default_rng().integers(1 << 31)) if seed is None else seed
    entropy = (require_play_settings(None, seed), 0, EVALUATING)
    rules = Rules(entropy, 0.0, stack_size, max_steps_per_episode, channels_first)
    preprocessing = Preprocessing.for_task(task.is_atari, sticky_actions)
    inner = environments.open_environment(task, rom, preprocessing)
    return _Stacked(inner, rules)


class _Stacked(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, inner: Environment, rules: Rules) -> None:
        self._inner, self._rules = inner, rules
        self._axis = axis = 0 if rules.channels_first else -1
        self._seed, self._episode, self._steps_left = rules.seed[0], 0, 0
        self.action_space, self.ale = inner.action_space, environments.emulator(inner)
        # The box holds 0, because a stack starts with zeros.
        first = environments.start_episode(inner, 0)
        box = inner.observation_space
        bounds = getattr(box, "low", 0), getattr(box, "high", getattr(box, "n", np.inf))
        low, high = (np.resize(bound, first.shape) for bound in bounds)
        stacked = (
            np.stack([b] * rules.stack_size, axis)
            for b in (np.minimum(low, 0), np.maximum(high, 0))
        )
        self.observation_space = gymnasium.spaces.Box(*stacked, dtype=first.dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        if seed is not None:
            self._seed, self._episode = require_play_settings(None, seed), 0
        super().reset(seed=None if seed is None else self._seed)
        own_seed, _ = episode_seeds((self._seed, 0, EVALUATING), self._episode)
        self._stack = Stack(
            environments.start_episode(self._inner, own_seed), self._rules.stack_size
        )
        self._episode, self._steps_left = self._episode + 1, self._rules.max_steps or MAX_STEPS
        return self._state(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, Any]:
        if not self._steps_left:
            raise UsageError("No episode is being played. Call reset() first.")
        if hasattr(self.action_space, "n"):
            action = np.asarray(action)[()]
            if not self.action_space.contains(action):
                raise UsageError(f"{action!r} is not an action of {self.action_space}.")
        observation, reward, terminal, over = environments.take_step(self._inner, action)
        self._stack.push(observation)
        self._steps_left = 0 if over else self._steps_left - 1
        return self._state(), reward, terminal, not (terminal or self._steps_left), {}

    def render(self) -> Any:
        return environments.picture(self._inner)

    def _state(self) -> Array:
        return np.moveaxis(self._stack.state, -1, self._axis).copy()
