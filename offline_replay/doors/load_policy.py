"""Builds a trained agent again from its checkpoint, with no data."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path
from typing import Literal

import numpy as np

from offline_replay.config import stand_ins
from offline_replay.config.gin_files import plain_errors
from offline_replay.config.own_config import OwnConfig
from offline_replay.doors.parsing import as_lightly_as_possible
from offline_replay.errors import UsageError
from offline_replay.evaluation.policy import Actor, Policy
from offline_replay.evaluation.trained_run import TrainedRun
from offline_replay.play.playing import require_play_settings
from offline_replay.runs import checkpoints
from offline_replay.runs.settings import Settings


def load_policy(
    run: str | os.PathLike[str], iteration: int | Literal["best"] | None = None, *, seed: int = 0
) -> Policy:
    """Loads a trained agent. It needs no data, and leaves your gin configuration as it is.

    Only a stock Dopamine agent, or a subclass of OfflineAgent, needs TensorFlow or Dopamine.

    Args:
        run: A training run's base_dir, or one of its checkpoints.
        iteration: The default is the last. "best" is the one that `keep_best` kept.
        seed: Seeds a stock Dopamine agent, which draws its own random actions.

    Example:
        policy = load_policy("runs/cql")
        states = open_dataset("data/Pong/1").states().sample(32).state
        policy(states), policy.action_values(states), policy.features(states)
    """
    if not isinstance(run, str | os.PathLike):
        raise UsageError(f"run must be the path of a training run, not {run!r:.80}.")
    seed = require_play_settings(None, seed)
    checkpoint, is_best = checkpoints.find_checkpoint(Path(run), iteration), iteration == "best"

    def with_dopamine() -> Policy:
        from offline_replay.stock.loading import load_with_dopamine

        return load_with_dopamine(checkpoint, is_best, seed)

    config = OwnConfig()
    with config.in_force(), plain_errors():
        is_ours = not (checkpoint.is_online or (checkpoint.folder / checkpoints.BUNDLE).exists())
        settings = is_ours and as_lightly_as_possible(functools.partial(_settings_of, checkpoint))
        if not settings:
            return with_dopamine()
        actor = _actor(checkpoint, settings)
    trained = TrainedRun(checkpoint, settings, is_best, config.in_force)
    return Policy(dataclasses.replace(actor, agent=lambda: with_dopamine().agent), trained)


def _settings_of(checkpoint: checkpoints.TrainingCheckpoint) -> Settings | None:
    """None if the run's agent is a class that only Dopamine can build."""
    from offline_replay.agents.objectives import DQN
    from offline_replay.config import describing, resolving, saved_config

    saved_config.restore_config(checkpoint)
    if resolving.references_to_dopamine(resolving.bindings_for_acting()):
        stand_ins.require_dopamine()
    if not resolving.names_our_agent():
        return None
    values = resolving.resolve(describing.FOR_ACTING)
    values.setdefault("objective", DQN())
    return Settings(**values)


def _actor(checkpoint: checkpoints.TrainingCheckpoint, settings: Settings) -> Actor:
    from offline_replay.agents.snapshot import Snapshot
    from offline_replay.agents.weights import online_weights
    from offline_replay.training.building import build_model

    setup, folder = checkpoint.setup, checkpoint.folder
    checkpoint.require_agent(type(settings.objective).__name__)
    model = build_model(settings, setup.num_actions, setup.game_ids)
    snapshot = Snapshot(model, online_weights(checkpoints.read_arrays(folder, "online/")))
    shape, dtype = setup.observation_shape, np.dtype(setup.observation_dtype)
    state_shape = (*shape, settings.stack_size)
    return Actor(state_shape, dtype, settings.epsilon_eval, snapshot, setup.game_ids)
