"""What makes an online run an ordinary one: its results, its settings, and how to load it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.adapters.dopamine.buffer.fixed_replay_buffer import FixedReplayBuffer
from offline_replay.adapters.dopamine.hooks.agent_hooks import memory_of
from offline_replay.config import saved_config
from offline_replay.config.resolving import bound
from offline_replay.errors import DatasetError
from offline_replay.play.environments import Task
from offline_replay.runs import checkpoints, identity
from offline_replay.runs.results import Iteration, Results, write_results
from offline_replay.stock.building import describe
from offline_replay.system.atomic import write_text
from offline_replay.training.run import DATA_FORMAT

# Acting needs none of these, and they would open data or write logs.
_FOR_TRAINING = re.compile(
    r"(?m)^([\w./]*(OfflineToOnline|log_experience|FixedReplayBuffer)\.\w+ = "
    r"|[\w./]+\.wrapped_memory = |import [\w.]+\.online_logging$).*$"
)


class OnlineRecord:
    """Keeps our files beside those of Dopamine's runner, which stay as they are."""

    def __init__(self, runner: Any, task: Task | None, label: str | None) -> None:
        self._runner, self._folder, agent = runner, Path(runner._base_dir), runner._agent
        config = saved_config.bound_config()
        seeds = re.findall(r"(?m)^[\w.]*Agent\.seed = (\d+)$", config)
        self._seed = int(seeds[-1]) if seeds else None  # Dopamine then takes one from the clock.
        dtype = getattr(agent, "observation_dtype", np.uint8)
        self._setup = checkpoints.Setup(
            agent=describe(agent),
            task=task,
            rom=None,
            seed=self._seed or 0,
            data="",
            num_actions=int(getattr(runner._environment.action_space, "n", 0)),
            observation_shape=tuple(agent.observation_shape),
            observation_dtype=np.dtype(getattr(dtype, "as_numpy_dtype", dtype)).name,
            max_steps_per_episode=runner._max_steps_per_episode,
            gin_config=_FOR_TRAINING.sub("", config),
            modules=saved_config.user_modules(),
        )
        evaluates = bound("create_runner", "schedule") != "continuous_train"
        self._phase = "eval" if evaluates and runner._evaluation_steps else "train"
        how = "online" if self._phase == "eval" else "online, training episodes"
        self._label = label or f"{bound('run_experiment.create_agent', 'agent_name')} ({how})"
        self._iterations: list[Iteration] = []
        self._resume()

    def attach(self) -> None:
        """Writes what is known so far, and has the runner add each iteration."""
        runner, config = self._runner, saved_config.operative_config()
        if self._iterations:
            identity.warn_of_changes(self._folder, config)
            checkpoints.write_online_record(self._folder, self._setup, self._iterations)
        write_text(self._folder / identity.CONFIG_NAME, config)
        buffer = getattr(getattr(runner._agent, "_replay", None), "fixed", memory_of(runner._agent))
        if isinstance(buffer := getattr(buffer, "fixed", buffer), FixedReplayBuffer):
            DATA_FORMAT.write(self._folder / "data.json", buffer.dataset.describe())
        self._write_results()
        play, checkpoint = runner._run_one_iteration, runner._checkpoint_experiment

        def play_and_note(number: int) -> Any:
            self._add(statistics := play(number))
            return statistics

        def save(number: int) -> None:
            # The record goes first, so that a kill leaves no checkpoint without its scores.
            checkpoints.write_online_record(self._folder, self._setup, self._iterations)
            checkpoint(number)
            self._write_results()

        runner._run_one_iteration, runner._checkpoint_experiment = play_and_note, save

    def _resume(self) -> None:
        """An earlier release kept no record, and its scores are in Dopamine's own log."""
        done = self._runner._start_iteration
        if done and (record := checkpoints.read_online_record(self._folder)):
            if record.setup.task != self._setup.task:
                cause = "it holds a run on another game"
                raise DatasetError(self._folder, cause, "Choose another --base_dir")
            self._iterations = record.iterations[:done]
        log = getattr(getattr(self._runner, "_logger", None), "data", {})
        for number in range(len(self._iterations), done):
            self._add(log.get(f"iteration_{number}", {}))

    def _add(self, statistics: Mapping[str, Any]) -> None:
        """Updates are counted by the schedule, so that the seeds' curves line up."""
        agent, done = self._runner._agent, self._iterations
        updates = self._runner._training_steps * getattr(agent, "_num_updates_per_train_step", 1)
        updates //= getattr(agent, "update_period", 1)
        scores = list(map(float, statistics.get(f"{self._phase}_episode_returns", ())))
        done.append(Iteration(len(done), int(updates) + (done[-1].updates if done else 0), scores))

    def _write_results(self) -> None:
        game = self._setup.task.name if self._setup.task else None
        asked = self._runner._num_iterations
        write_results(self._folder, Results(game, self._label, self._seed, asked, self._iterations))
