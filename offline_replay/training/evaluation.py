"""Builds a trained agent again from its checkpoint, with no data, and scores it."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import gin
import numpy as np

from offline_replay.errors import UsageError, require_positive
from offline_replay.formats import games
from offline_replay.play import environments
from offline_replay.play.environments import Environment, Task
from offline_replay.play.playing import require_play_settings, score_games
from offline_replay.system.video import video_writer
from offline_replay.training import checkpoints
from offline_replay.training.gin_files import load_gin, plain_errors

_STEPS_A_SECOND = 15  # an Atari game's own speed


@dataclasses.dataclass(frozen=True)
class Trained:
    agent: Any
    environment: Environment
    task: Task
    checkpoint: checkpoints.TrainingCheckpoint


def load_trained(
    path: Path,
    *,
    iteration: int | None = None,
    game: str | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    rom: str | None = None,
) -> Trained:
    """This replaces the process's gin configuration with the run's."""
    seed = require_play_settings(epsilon, seed)
    checkpoint = checkpoints.find_checkpoint(path, iteration)
    setup = checkpoint.setup

    import offline_replay.stock  # noqa: F401
    from offline_replay.adapters.dopamine.wrapped_buffer import Offline
    from offline_replay.training.building import bound, create_agent, create_environment

    gin.clear_config()
    load_gin([], [setup.gin_config])
    task = setup.task
    if game is not None:
        task = Task(games.find_game(game) or game, bool(task and task.full_action_set))
    rom = rom or (setup.rom if task == setup.task else None)
    with plain_errors():
        factory = bound("FixedReplayRunner", "create_environment_fn")
        environment = create_environment(task, rom, factory)
        if environment is None:
            raise UsageError("The run does not say which game it is for. Pass --game.")
        task = task or Task(type(environment).__name__)
        fits = np.prod(environment.observation_space.shape) == np.prod(setup.observation_shape)
        if not fits or environments.action_count(environment) != setup.num_actions:
            raise UsageError(
                f"{task.name} does not have the {setup.num_actions} actions and the "
                f"observations of shape {setup.observation_shape} that the agent was trained for."
            )
        kinds = [bound("FixedReplayRunner", name) for name in ("agent", "create_agent_fn")]
        observations = (setup.observation_shape, np.dtype(setup.observation_dtype))
        offline = Offline(seed, observations=observations)
        agent = create_agent(environment, offline, None, *kinds)
    checkpoints.load_weights(agent, checkpoint)
    agent.eval_mode = True
    if epsilon is not None:
        agent.epsilon_eval = epsilon
    return Trained(agent, environment, task, checkpoint)


def evaluate(
    trained: Trained,
    episodes: int = 10,
    seed: int = 0,
    max_steps_per_episode: int | None = None,
    video: Path | None = None,
    show_progress: bool = True,
) -> list[float]:
    """Game scores. `video` is an MP4 or GIF file for the first episode."""
    limit = max_steps_per_episode
    if limit is None:
        limit = trained.checkpoint.setup.max_steps_per_episode or 27_000
    require_positive(episodes=episodes, max_steps_per_episode=limit)
    environments.seed_environment(trained.environment, seed, 0, 2)
    with contextlib.ExitStack() as stack:
        watch = None
        if video is not None:
            add_frame = stack.enter_context(video_writer(video, _STEPS_A_SECOND))

            def watch() -> None:
                add_frame(environments.picture(trained.environment))

        return score_games(
            trained.environment,
            trained.agent,
            episodes=episodes,
            max_steps=limit,
            watch=watch,
            show_progress=show_progress,
        )
