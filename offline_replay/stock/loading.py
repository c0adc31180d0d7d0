"""Builds a trained Dopamine agent again from its checkpoint, with no data."""

from __future__ import annotations

import numpy as np

from offline_replay.adapters.dopamine.buffer.wrapped_buffer import Offline
from offline_replay.config.gin_files import plain_errors
from offline_replay.config.own_config import OwnConfig
from offline_replay.config.resolving import bound, resolve
from offline_replay.config.saved_config import restore_config
from offline_replay.evaluation.policy import Policy
from offline_replay.evaluation.trained_run import TrainedRun
from offline_replay.runs.checkpoints import TrainingCheckpoint
from offline_replay.runs.settings import OF_PLAY, RUNNER, Settings
from offline_replay.stock.building import create_agent, describe
from offline_replay.stock.bundles import load_weights
from offline_replay.training.run_data import sizes_alone


def load_with_dopamine(checkpoint: TrainingCheckpoint, is_best: bool, seed: int) -> Policy:
    config, setup = OwnConfig(), checkpoint.setup
    with config.in_force(), plain_errors():
        restore_config(checkpoint)
        run = TrainedRun(checkpoint, Settings(**resolve(OF_PLAY)), is_best, config.in_force)
        kind, factory = (bound(RUNNER, name) for name in ("agent", "create_agent_fn"))
        if setup.tasks and (factory or bound("Runner", "create_agent_fn")):
            environment = run.environment(setup.tasks[0])  # The factory may look at any of it.
        else:
            environment = sizes_alone(setup.num_actions, setup.observation_shape)
        observations = (setup.observation_shape, np.dtype(setup.observation_dtype))
        offline = Offline(seed, observations=observations, games=setup.game_ids)
        agent = create_agent(environment, offline, None, kind, factory)
        checkpoint.require_agent(describe(agent))
        load_weights(agent, checkpoint)
        agent.eval_mode = True
        return Policy(agent, run)
