"""Dopamine's runner, with its training phase turned into updates on fixed data."""

from __future__ import annotations

import math
import numbers
import os
import time
from pathlib import Path
from typing import Any

import filelock
import gin

from offline_replay.adapters.dopamine import compat
from offline_replay.adapters.dopamine.agent_hooks import memory_of
from offline_replay.adapters.dopamine.fixed_replay_buffer import FixedReplayBuffer
from offline_replay.adapters.dopamine.wrapped_buffer import Offline
from offline_replay.errors import DatasetError, UsageError, require_positive, warn
from offline_replay.formats.discovery import Paths
from offline_replay.formats.file_choice import Names
from offline_replay.play import environments
from offline_replay.play.legacy_roms import warn_of_another_rom
from offline_replay.play.playing import require_play_settings, score_games
from offline_replay.sampling.dataset import Dataset
from offline_replay.system.atomic import write_text
from offline_replay.system.progress import progress_bar
from offline_replay.system.versions import Format
from offline_replay.training import checkpoints, run_data
from offline_replay.training.building import bound, create_agent, create_environment, describe
from offline_replay.training.gin_files import bound_config, operative_config
from offline_replay.training.results import Iteration, Results, write_results
from offline_replay.training.resuming import require_same_run
from offline_replay.training.summaries import write_scalars
from offline_replay.training.unused_bindings import check_bindings

compat.repair()

from dopamine.discrete_domains import run_experiment  # noqa: E402
from dopamine.metrics.statistics_instance import StatisticsInstance  # noqa: E402

_DATA_FORMAT = Format("offline_replay.data", 1)


@gin.configurable(module="offline_replay", denylist=["base_dir"])
class FixedReplayRunner(run_experiment.Runner):
    """Trains on replay logs, evaluates in the emulator, and resumes from its last checkpoint.

    Where a parameter that Dopamine's Runner also has is left None, Runner's binding or default
    applies. `train` parses gin files and then builds one of these.

    Args:
        base_dir: Where the run is written, or resumed from.
        replay_dir: A run, a game, a root of games, a list of those, or a Dataset.
        suffixes, skip_bad: As for `open_dataset`.
        game: The ALE game or Gymnasium id to evaluate on. The default is the data's.
        rom: A ROM file to evaluate on, in place of ALE's.
        seed: Seeds the agent, the sampler and the environment.
        label: The run's name in reports.
        init_checkpoint_dir: A run whose weights to start from.
        num_iterations, training_steps: The run's length, and the agent steps in an iteration.
        evaluation_steps: Whole games are played until this many steps have passed.
        evaluation_episodes: A number of games to play instead.
        max_steps_per_episode: A game is stopped after this many steps.
        keep_checkpoints: How many of the latest training checkpoints to keep.
        show_progress: Shows progress bars, and a line for each iteration.
        agent: The agent's class.
        create_agent_fn, create_environment_fn: Factories, as for Dopamine's Runner.
    """

    def __init__(
        self,
        base_dir: str | os.PathLike[str],
        create_agent_fn: Any = None,
        create_environment_fn: Any = None,
        *,
        agent: Any = None,
        replay_dir: Paths | Dataset | None = None,
        suffixes: Names = None,
        skip_bad: bool = False,
        game: str | None = None,
        rom: str | None = None,
        seed: int | None = None,
        label: str | None = None,
        init_checkpoint_dir: str | None = None,
        num_iterations: int | None = None,
        training_steps: int | None = None,
        evaluation_steps: int | None = None,
        evaluation_episodes: int | None = None,
        max_steps_per_episode: int | None = None,
        keep_checkpoints: int | None = 2,
        show_progress: bool = True,
    ) -> None:
        if "://" in str(base_dir):
            raise UsageError(f"base_dir must be a local folder, not {base_dir}.")
        self._folder = Path(base_dir).expanduser().absolute()
        seed = (bound("JaxDQNAgent", "seed") or 0) if seed is None else seed
        self._seed = require_play_settings(None, seed)
        schedule = _checked_schedule(
            num_iterations=num_iterations,
            training_steps=training_steps,
            evaluation_steps=evaluation_steps,
            max_steps_per_episode=max_steps_per_episode,
        )
        if keep_checkpoints is not None:
            require_positive(keep_checkpoints=keep_checkpoints)
        if evaluation_episodes is not None:
            _require_count("evaluation_episodes", evaluation_episodes)
        self._keep, self._show_progress = keep_checkpoints, show_progress
        self._episodes, self._init_checkpoint_dir = evaluation_episodes, init_checkpoint_dir
        self._rom = rom and str(Path(rom).expanduser().absolute())

        source = replay_dir
        for buffer in (
            "WrappedFixedReplayBuffer",
            "PrioritizedFixedReplayBuffer",
            "FixedReplayBuffer",
        ):
            source = bound(buffer, "data_dir") if source is None else source
        game = game or bound("create_atari_environment", "game_name")
        self._task, data = run_data.find_data(self._folder, source, game)
        data |= {"suffixes": suffixes} if suffixes is not None else {}
        data |= {"skip_bad": True} if skip_bad else {}
        environment = create_environment(self._task, self._rom, create_environment_fn)
        if environment is None:
            steps = schedule.get("evaluation_steps", bound("Runner", "evaluation_steps"))
            evaluates = 0 not in (steps, evaluation_episodes)
            environment = run_data.stand_in_environment(data, evaluates)
        checkpoints.require_no_other_checkpoints(self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._folder / checkpoints.LOCK_NAME, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            remedy = "Wait for it, or choose another --base_dir"
            raise DatasetError(self._folder, "another run is training here", remedy) from None

        def check(memory: FixedReplayBuffer) -> None:
            run_data.require_fit(memory.dataset, environment, self._task)
            warn_of_another_rom(memory.dataset, self._task, self._rom)

        def build(sess: Any, environment: Any, summary_writer: Any) -> Any:
            offline = Offline(self._seed, data, check=check)
            built = create_agent(environment, offline, summary_writer, agent, create_agent_fn)
            self._unused_bindings = check_bindings(built)
            return built

        try:
            super().__init__(
                str(self._folder), build, lambda: environment, use_legacy_logger=False, **schedule
            )
            self._label = label or describe(self._agent)
            self._save_what_is_used()
        except BaseException:
            self._lock.release()
            raise

    def _initialize_checkpointer_and_maybe_resume(self, checkpoint_file_prefix: str) -> None:
        self._memory = memory_of(self._agent)
        shape, dtype = self._memory.dataset.columns["observation"]
        self._setup = checkpoints.Setup(
            agent=describe(self._agent),
            task=self._task,
            rom=self._rom,
            seed=self._seed,
            data=self._memory.dataset.fingerprint(),
            num_actions=int(self._agent.num_actions),
            observation_shape=shape,
            observation_dtype=dtype.name,
            max_steps_per_episode=self._max_steps_per_episode,
            gin_config=bound_config(),
        )
        self._iterations: list[Iteration] = []
        if checkpoints.saved_iterations(self._folder):
            last = checkpoints.find_checkpoint(self._folder)
            require_same_run(self._folder, last.setup, self._setup)
            checkpoints.resume_agent(self._agent, last)
            self._iterations = last.iterations
        elif self._init_checkpoint_dir is not None:
            checkpoints.start_from(self._agent, Path(self._init_checkpoint_dir).expanduser())
        self._start_iteration = len(self._iterations)

    def _save_what_is_used(self) -> None:
        _DATA_FORMAT.write(self._folder / "data.json", self._memory.dataset.describe())
        write_text(self._folder / "config.gin", operative_config(self._unused_bindings))
        write_results(self._folder, self.results)

    @property
    def results(self) -> Results:
        """What results.json holds: the scores and times of each iteration so far."""
        game = self._task.name if self._task else None
        return Results(game, self._label, self._seed, self._num_iterations, list(self._iterations))

    def run_experiment(self) -> Results:
        """Runs the iterations that are left, and returns the results of all."""
        try:
            if self._start_iteration:
                self._say(f"{self._start_iteration} of {self._num_iterations} iterations are done")
            for number in range(self._start_iteration, self._num_iterations):
                self._iterations.append(self._run_one_iteration(number))
                self._publish(self._iterations[-1])
                checkpoints.write_checkpoint(
                    self._folder, self._agent, self._setup, self._iterations, self._keep
                )
                write_results(self._folder, self.results)
                self._start_iteration = number + 1
        finally:
            self._collector_dispatcher.close()
            self._lock.release()
        return self.results

    def _run_one_iteration(self, iteration: int) -> Iteration:
        started, waited = time.perf_counter(), self._memory.seconds_sampling
        updates = self._train(iteration)
        loss = getattr(self._agent, "take_mean_loss", lambda: None)()
        trained = time.perf_counter()
        if loss is not None and not math.isfinite(loss):
            warn(f"The loss of iteration {iteration} is {loss}. Try a lower learning rate.")
            loss = None
        return Iteration(
            iteration=iteration,
            updates=updates + (self._iterations[-1].updates if self._iterations else 0),
            eval_returns=self._evaluate(iteration),
            train_seconds=trained - started,
            data_wait_seconds=self._memory.seconds_sampling - waited,
            eval_seconds=time.perf_counter() - trained,
            loss=loss,
        )

    def _train(self, iteration: int) -> int:
        """Returns the number of updates."""
        agent, waited = self._agent, self._memory.seconds_sampling
        agent.eval_mode = False
        first = agent.training_steps
        title = f"Iteration {iteration + 1}/{self._num_iterations}"
        with progress_bar(title, self._training_steps, "step", self._show_progress) as bar:
            for _ in range(self._training_steps):
                agent._train_step()
                bar.update()
        period = agent.update_period
        due = math.ceil((first + self._training_steps) / period) - math.ceil(first / period)
        if due and self._memory.seconds_sampling == waited:
            raise UsageError(
                f"{type(agent).__name__} made no update in {self._training_steps} training steps: "
                "its _train_step never sampled the replay buffer."
            )
        return int(due * getattr(agent, "_num_updates_per_train_step", 1))

    def _evaluate(self, iteration: int) -> list[float]:
        if self._evaluation_steps == 0 or self._episodes == 0:
            return []
        self._agent.eval_mode = True
        environments.seed_environment(self._environment, self._seed, iteration, 1)
        if hasattr(self._agent, "seed_actions"):
            self._agent.seed_actions(self._seed, iteration)
        return score_games(
            self._environment,
            self._agent,
            episodes=self._episodes,
            steps=self._evaluation_steps,
            max_steps=self._max_steps_per_episode or 27_000,
            show_progress=self._show_progress,
        )

    def _publish(self, done: Iteration) -> None:
        """Writes TensorBoard's scalars under Dopamine's names, and a line for the user."""
        scalars = {
            "Train/AverageStepsPerSecond": self._training_steps / done.train_seconds,
            "Train/Loss": done.loss,
            "Eval/NumEpisodes": len(done.eval_returns),
            "Eval/AverageReturns": done.mean_return,
        }
        known = {name: value for name, value in scalars.items() if value is not None}
        write_scalars(self._summary_writer, known, done.iteration)
        self._collector_dispatcher.write(
            [StatisticsInstance(name, value, done.iteration) for name, value in known.items()],
            collector_allowlist=("console", "pickle"),
        )
        self._collector_dispatcher.flush()
        line = f"Iteration {done.iteration + 1}/{self._num_iterations}: {done.updates:,} updates"
        if done.eval_returns:
            line += f", mean score {done.mean_return:.2f} in {len(done.eval_returns)} episodes"
        self._say(line)

    def _say(self, line: str) -> None:
        if self._show_progress:
            print(line, flush=True)


def _checked_schedule(**given: int | None) -> dict[str, int]:
    """Those of `given` that override Runner's, once the values that will apply are checked."""
    schedule = {}
    for name, own in given.items():
        value = bound("Runner", name) if own is None else own
        if value is not None:
            schedule[name] = _require_count(name, value)
        if value == 0 and name in ("num_iterations", "training_steps"):
            raise UsageError(f"With {name} = 0 the run would make no update. Use at least 1.")
    return {name: value for name, value in schedule.items() if given[name] is not None}


def _require_count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise UsageError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return int(value)
