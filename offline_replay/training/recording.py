"""Plays a game or a task, and writes what happened as replay logs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.errors import DatasetError, UsageError, require_positive
from offline_replay.formats import games
from offline_replay.formats.writing import publishing
from offline_replay.formats.writing.writer import ReplayWriter
from offline_replay.play import environments
from offline_replay.play.environments import Environment, Task
from offline_replay.play.playing import Player, play_game, require_play_settings
from offline_replay.system.progress import progress_bar
from offline_replay.training.tasks import task_environment

POLICIES = ("random", "scripted")
_DEFAULT_EPSILON = {"random": 1.0, "scripted": 0.1, "checkpoint": 0.01}


class RandomPlayer:
    def __init__(self, environment: Environment, seed: int) -> None:
        self._actions = environment.action_space
        self._actions.seed(seed)

    def begin_episode(self, observation: Any) -> Any:
        return self._actions.sample()

    def step(self, reward: float, observation: Any) -> Any:
        return self._actions.sample()


class BreakoutScript:
    """Serves, then keeps the paddle under the ball. It reads both from the console's memory."""

    _NOOP, _FIRE, _RIGHT, _LEFT = range(4)
    _PADDLE_X, _BALL_X, _BALL_Y = 72, 99, 101

    def __init__(self, environment: Environment, epsilon: float, seed: int) -> None:
        self._ale = environments.emulator(environment)
        self._epsilon = epsilon
        self._random = np.random.default_rng(seed)

    def begin_episode(self, observation: Any) -> int:
        return self.step(0.0, observation)

    def step(self, reward: float, observation: Any) -> int:
        if self._random.random() < self._epsilon:
            return int(self._random.integers(4))
        memory = self._ale.getRAM()
        if memory[self._BALL_Y] == 0:
            return self._FIRE
        gap = int(memory[self._BALL_X]) - int(memory[self._PADDLE_X]) - 4
        if abs(gap) < 6:
            return self._NOOP
        return self._RIGHT if gap > 0 else self._LEFT


def record(
    out_dir: str | os.PathLike[str],
    game: str | None = None,
    *,
    policy: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    epsilon: float | None = None,
    steps: int = 100_000,
    seed: int = 0,
    rows_per_suffix: int = 1_000_000,
    max_steps_per_episode: int = 27_000,
    clip_rewards: bool | None = None,
    rom: str | None = None,
    show_progress: bool = True,
) -> list[float]:
    """Plays a game, writes the play as replay logs, and returns the finished games' scores.

    Args:
        out_dir: The logs go in its folder replay_logs.
        game: An ALE game or a Gymnasium id. The default is the checkpoint's.
        policy: "random", which is the default, or "scripted", for Breakout.
        checkpoint: A training run to play, in place of a policy.
        epsilon: The share of random actions: 0.1 for the script, and 0.01 for a checkpoint.
        steps: How many steps to write.
        seed: Seeds the policy and the environment.
        rows_per_suffix: How many rows a suffix may have.
        max_steps_per_episode: A game that lasts this long ends in a time-out.
        clip_rewards: The default is to clip them on Atari only.
        rom: A ROM file to play, in place of ALE's.
        show_progress: Shows a progress bar.

    Example:
        record("data/Pong/1", "Pong", steps=10_000)
    """
    require_positive(steps=steps, max_steps_per_episode=max_steps_per_episode)
    policy = _checked_policy(policy, checkpoint)
    if epsilon is not None and policy == "random":
        raise UsageError("epsilon has no effect on the random policy. Choose another, or omit it.")
    epsilon = _DEFAULT_EPSILON[policy] if epsilon is None else float(epsilon)
    seed = require_play_settings(epsilon, seed)
    folder = publishing.logs_folder(out_dir)
    if any(folder.glob("*_ckpt.*.gz")) or any(folder.parent.glob("*_ckpt.*.gz")):
        raise DatasetError(out_dir, "it already holds replay logs", "Record into a new folder")

    task, environment, player = _set_up(game, policy, checkpoint, epsilon, seed, rom)
    clip = task.is_atari if clip_rewards is None else clip_rewards
    environments.seed_environment(environment, seed)
    writer = ReplayWriter(
        folder,
        stack_size=4 if task.is_atari else 1,
        rows_per_suffix=rows_per_suffix,
        game=task.name if task.is_atari else None,
        environment=None if task.is_atari else task.name,
        num_actions=getattr(environment.action_space, "n", None),
        full_action_set=task.full_action_set,
        rewards_clipped=clip,
        settings={"policy": policy, "epsilon": epsilon, "seed": seed},
    )
    scores: list[float] = []
    with writer, progress_bar(f"Recording {task.name}", steps, "step", show_progress) as bar:
        while steps:
            score = 0.0
            for step in play_game(environment, player, max_steps_per_episode):
                frame = step.observation[..., 0] if task.is_atari else step.observation
                reward = min(max(step.reward, -1.0), 1.0) if clip else step.reward
                writer.add(frame, step.action, reward, step.terminal, step.timeout)
                bar.update()
                score += step.reward
                steps -= 1
                if step.game_over:
                    scores.append(score)
                if not steps:
                    break
        writer.end_episode(has_end=False)
    return scores


def _checked_policy(policy: str | None, checkpoint: object) -> str:
    if checkpoint is not None:
        if policy is not None:
            raise UsageError("Give a policy or a checkpoint, not both.")
        return "checkpoint"
    if policy not in (None, *POLICIES):
        raise UsageError(f"policy must be one of {', '.join(POLICIES)}, not {policy!r}.")
    return policy or "random"


def _set_up(
    game: str | None,
    policy: str,
    checkpoint: str | os.PathLike[str] | None,
    epsilon: float,
    seed: int,
    rom: str | None,
) -> tuple[Task, Environment, Player]:
    if checkpoint is not None:
        from offline_replay.training.evaluation import load_trained

        trained = load_trained(Path(checkpoint), game=game, epsilon=epsilon, seed=seed, rom=rom)
        return trained.task, trained.environment, trained.agent
    if game is None:
        raise UsageError("Name a game, such as Breakout, or a task, such as CartPole-v1.")
    task = Task(games.find_game(game) or game)
    if policy == "scripted" and task.name != "Breakout":
        raise UsageError(f"The scripted policy plays Breakout only, not {task.name}.")
    environment = task_environment(task, rom)
    if policy == "scripted":
        return task, environment, BreakoutScript(environment, epsilon, seed)
    return task, environment, RandomPlayer(environment, seed)
