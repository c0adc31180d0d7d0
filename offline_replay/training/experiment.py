"""One training run, from gin files to results."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from offline_replay.errors import UsageError
from offline_replay.formats.discovery import Paths
from offline_replay.formats.file_choice import Names
from offline_replay.sampling.dataset import Dataset
from offline_replay.training.gin_files import load_gin, plain_errors, require_gin_files
from offline_replay.training.results import Results

BASELINES = ("dqn", "cql", "qr_dqn", "rem", "c51", "iqn", "dr3", "bc")
# batch_rl's --agent_name, and our config for each.
AGENT_NAMES = {name: name for name in BASELINES} | {"quantile": "qr_dqn", "multi_head_dqn": "rem"}


def train(
    base_dir: str | os.PathLike[str],
    gin_files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    gin_bindings: Sequence[str] = (),
    *,
    agent_name: str | None = None,
    create_agent_fn: Any = None,
    create_environment_fn: Any = None,
    agent: Any = None,
    replay_dir: Paths | Dataset | None = None,
    suffixes: Names = None,
    skip_bad: bool | None = None,
    game: str | None = None,
    rom: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    label: str | None = None,
    init_checkpoint_dir: str | os.PathLike[str] | None = None,
    num_iterations: int | None = None,
    training_steps: int | None = None,
    evaluation_steps: int | None = None,
    evaluation_episodes: int | None = None,
    max_steps_per_episode: int | None = None,
    keep_checkpoints: int | None = None,
    show_progress: bool | None = None,
) -> Results:
    """Runs or resumes an experiment. This replaces the process's gin configuration.

    A setting that is left None goes by gin, as a parameter of FixedReplayRunner.

    Args:
        base_dir: Where the run is written, or resumed from.
        gin_files: Paths, or shipped configs such as "cql". A later one overrides an earlier one.
        gin_bindings: Lines of gin, which override the files.
        agent_name: A baseline, by our name or by batch_rl's.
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

    Example:
        results = train("runs/cql", ["cql", "demo"], replay_dir="data/Breakout/1")
        print(results.iterations[-1].mean_return)
    """
    settings = {name: _plain(value) for name, value in locals().items() if value is not None}
    for name in ("base_dir", "gin_files", "gin_bindings", "agent_name"):
        settings.pop(name, None)
    given = [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files
    files = [os.fspath(file) for file in given]
    gin_bindings = [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings
    if agent_name is not None and agent_name not in AGENT_NAMES:
        raise UsageError(f"agent_name must be one of {', '.join(AGENT_NAMES)}, not {agent_name!r}.")
    require_gin_files(files)  # before the slow imports

    import offline_replay.stock  # noqa: F401
    from offline_replay.training.building import bound
    from offline_replay.training.runner import FixedReplayRunner

    gin.clear_config()
    names = [Path(file).stem for file in files]
    with plain_errors():
        if agent_name is None:
            load_gin(files, gin_bindings)
        else:
            load_gin([f"offline_replay/configs/{AGENT_NAMES[agent_name]}.gin"])
            named = bound("FixedReplayRunner", "agent"), bound("OfflineAgent", "objective")
            load_gin(files, gin_bindings)
            same = issubclass(bound("FixedReplayRunner", "agent"), named[0])
            if not (same and isinstance(bound("OfflineAgent", "objective"), type(named[1]))):
                raise UsageError(
                    f"--agent_name={agent_name} and the gin files choose different agents. "
                    "Leave --agent_name out."
                )
            if not set(names) & set(BASELINES):
                names.insert(0, AGENT_NAMES[agent_name])
        if names and bound("FixedReplayRunner", "label") is None:
            settings.setdefault("label", "+".join(names))
        # Bound, a setting appears in the configuration that the run saves.
        for name in [name for name, value in settings.items() if _is_literal(value)]:
            load_gin([], [f"FixedReplayRunner.{name} = {settings.pop(name)!r}"])
        return FixedReplayRunner(base_dir, **settings).run_experiment()


def _plain(value: Any) -> Any:
    """Paths and NumPy's values as those that a gin file can hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_literal(value: object) -> bool:
    return all(type(v) in (str, int, bool) for v in (value if type(value) is list else [value]))
