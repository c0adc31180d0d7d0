"""Plays episodes, for evaluation and for recording."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from offline_replay.errors import UsageError
from offline_replay.play.environments import Environment, emulator
from offline_replay.system.progress import progress_bar


class Player(Protocol):
    """The part of a Dopamine agent that acts."""

    def begin_episode(self, observation: Any) -> Any: ...

    def step(self, reward: float, observation: Any) -> Any: ...


class Step(NamedTuple):
    observation: Any
    action: Any
    reward: float  # unclipped
    terminal: bool
    timeout: bool
    game_over: bool  # With terminal_on_life_loss, a terminal need not end the game.


def require_play_settings(epsilon: float | None, seed: int) -> int:
    """Returns the seed as a plain int, which JSON and Gymnasium need."""
    if epsilon is not None and not 0 <= epsilon <= 1:
        raise UsageError(f"epsilon must be from 0 to 1, not {epsilon}.")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 31:
        raise UsageError(f"seed must be a whole number from 0 to {(1 << 31) - 1}, not {seed!r}.")
    return int(seed)


def play_game(environment: Environment, player: Player, max_steps: int | None) -> Iterator[Step]:
    ale = emulator(environment)
    observation = environment.reset()
    action = player.begin_episode(observation)
    for count in itertools.count(1):
        # Agents return arrays of no dimensions, which some tasks refuse.
        following, reward, terminal, _ = environment.step(np.asarray(action)[()])
        if terminal and ale is not None and ale.game_truncated():
            terminal = False  # Dopamine's preprocessing calls the emulator's time limit a terminal.
        over = bool(environment.game_over) or count == max_steps
        yield Step(observation, action, float(reward), bool(terminal), over and not terminal, over)
        if over:
            return
        observation = following
        action = player.begin_episode(observation) if terminal else player.step(reward, observation)


def score_games(
    environment: Environment,
    player: Player,
    *,
    episodes: int | None,
    steps: int = 0,
    max_steps: int | None,
    watch: Callable[[], None] | None = None,
    show_progress: bool = True,
) -> list[float]:
    """Game scores of `episodes` whole games or, with None, of as many as fill `steps`.

    `watch` is called after each step of the first game.
    """
    scores: list[float] = []
    played = 0
    total, unit = (steps, "step") if episodes is None else (episodes, "episode")
    with progress_bar("Evaluating", total, unit, show_progress) as bar:
        while (done := played if episodes is None else len(scores)) < total:
            bar.update(done - bar.n)
            score = 0.0
            for step in play_game(environment, player, max_steps):
                score += step.reward
                played += 1
                if watch is not None and not scores:
                    watch()
            scores.append(score)
    return scores
