"""Dopamine's Runner as a shell round our loop."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

import gin
from dopamine.discrete_domains import run_experiment

from offline_replay.adapters.dopamine.buffer.wrapped_buffer import Offline
from offline_replay.config import saved_config
from offline_replay.config.resolving import bound, resolve, without_dopamines_factory
from offline_replay.config.tasks import bound_preprocessing
from offline_replay.errors import UsageError, require_whole
from offline_replay.runs import checkpoints, keywords
from offline_replay.runs.results import Results
from offline_replay.runs.settings import DEFAULTS, GIN_NAMES, OF_PLAY, RUNNER, SCHEDULE, Settings
from offline_replay.stock.building import create_agent
from offline_replay.stock.summaries import publish
from offline_replay.stock.trainee import trainee_of
from offline_replay.stock.unused_bindings import check_bindings
from offline_replay.training.plan import Plan
from offline_replay.training.run import ForLoading, Run

# Dopamine's defaults for its own checkpoints and pickled logs, of which we write neither.
UNWRITTEN = {"checkpoint_file_prefix": "ckpt", "logging_file_prefix": "log", "log_every_n": 1}
# These may be bound on Dopamine's classes too. The agent and the buffer read their own.
_INHERITED = (*SCHEDULE, *OF_PLAY, "replay_dir", "game", "seed", "clip_rewards")
_KEYWORDS = {
    name: None if name in _INHERITED else DEFAULTS[name]
    for name, (first, *_) in GIN_NAMES.items()
    if first.startswith(f"{RUNNER}.")
}


@gin.configurable(module="offline_replay", denylist=["base_dir"])
class FixedReplayRunner(run_experiment.Runner):
    """Trains on replay logs, evaluates in the emulator, and resumes from its last checkpoint.

    Where a parameter that Dopamine's Runner also has is left None, Runner's binding or default
    applies. `train` builds one of these for a configuration that needs Dopamine.

    Args:
        base_dir: Where the run is written, or resumed from.
        agent: The agent's class.
        create_agent_fn: A factory for the agent, as for Dopamine's Runner.
    """

    __doc__ = keywords.with_keywords_help(__doc__, _KEYWORDS)

    def __init__(
        self,
        base_dir: str | os.PathLike[str],
        create_agent_fn: Any = None,
        create_environment_fn: Any = None,
        *,
        agent: Any = None,
        **settings: Any,
    ) -> None:
        if type(self)._run_one_iteration is not run_experiment.Runner._run_one_iteration:
            raise UsageError(
                f"{type(self).__name__}._run_one_iteration would never be called. "
                "To do something after each iteration, pass callbacks."
            )
        given = settings | {"create_environment_fn": create_environment_fn}
        self._plan = plan = Plan(base_dir, _settings_from(given))
        self._seed, clips = plan.settings.seed, bool(plan.settings.clip_rewards)
        if (
            any(task.is_atari for task in plan.data.tasks)
            and not plan.settings.create_environment_fn
        ):
            bound_preprocessing()  # which refuses the bindings that our emulator cannot obey

        def build(sess: Any, environment: Any, summary_writer: Any) -> Any:
            check, narrow = lambda memory: plan.check(memory.dataset), plan.held_out.narrow
            offline = Offline(self._seed, plan.data.arguments, check, narrow=narrow, plan=plan)
            built = create_agent(environment, offline, summary_writer, agent, create_agent_fn)
            self._unused_bindings = check_bindings(built)
            return built

        self._lock = checkpoints.lock_folder(plan.folder)
        try:
            # What is passed here stays out of config.gin, where Runner's default would mislead.
            super().__init__(
                str(plan.folder),
                build,
                lambda: plan.environment,
                clip_rewards=clips,
                use_legacy_logger=False,
                **UNWRITTEN,
                **{name: int(given[name]) for name in SCHEDULE if given.get(name) is not None},
            )
            if clips and bound("FixedReplayBuffer", "clip_rewards") is False:
                self._unused_bindings.append("FixedReplayBuffer.clip_rewards")
            self._run.save_what_is_used(saved_config.operative_config(self._unused_bindings))
        except BaseException:
            self._lock.release()
            raise

    keywords.add_keywords(__init__, _KEYWORDS)

    def _initialize_checkpointer_and_maybe_resume(self, checkpoint_file_prefix: str) -> None:
        for_loading = ForLoading(saved_config.bound_config(), saved_config.user_modules())
        self._run = Run(self._plan, trainee_of(self._agent, self._plan), for_loading)
        self._start_iteration = len(self.results.iterations)

    @property
    def results(self) -> Results:
        """What results.json holds: the scores and times of each iteration so far."""
        return self._run.results

    def run_experiment(self) -> Results:
        """Runs the iterations that are left, and returns the results of all."""
        self._agent.eval_mode = False
        with contextlib.closing(self._collector_dispatcher), contextlib.ExitStack() as stack:
            stack.callback(self._lock.release)
            return self._run.go(
                functools.partial(publish, self._summary_writer, self._collector_dispatcher),
                self._fine_grained_print_to_console,
                **{name: getattr(self, f"_{name}") for name in SCHEDULE},  # as a subclass left them
            )


def _settings_from(given: Mapping[str, Any]) -> Settings:
    if unknown := given.keys() - _KEYWORDS.keys():
        raise TypeError(f"{RUNNER} got an unexpected keyword argument {min(unknown)!r}")
    _check_inherited(gin.get_bindings(run_experiment.Runner))
    own = {n: value for n, value in given.items() if value is not None or n == "keep_checkpoints"}
    values = resolve([name for name in (*_INHERITED, "full_action_set") if name not in own]) | own
    on_buffer = any(
        bound(*name.split(".")) for name in GIN_NAMES["clip_rewards"] if "Buffer" in name
    )
    if on_buffer and not values["clip_rewards"]:
        raise UsageError("clip_rewards is False on the runner and True on the buffer. Keep one.")
    return Settings(**without_dopamines_factory(values))


def _check_inherited(bindings: Mapping[str, Any]) -> None:
    """Refuses the bindings of Dopamine's Runner that we cannot obey."""
    if "base_dir" in bindings:
        raise UsageError("Runner.base_dir cannot be bound. Pass --base_dir.")
    for name in ("num_iterations", "training_steps", "evaluation_steps"):
        require_whole(f"Runner.{name}", bindings.get(name, 0))
    for name, usual in {**UNWRITTEN, "use_legacy_logger": False}.items():
        if bindings.get(name, usual) != usual:
            raise UsageError(
                f"Runner.{name} is for Dopamine's own checkpoints and pickled logs, and this "
                "runner writes checkpoints/N/ and results.json instead. Remove the binding."
            )
