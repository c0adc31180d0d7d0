"""Which game a run's data is from, and whether the data, the emulator and the run's folder fit."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from offline_replay.errors import DatasetError, UsageError, warn
from offline_replay.formats import games
from offline_replay.formats.discovery import Paths, find_checkpoints, read_metadata
from offline_replay.formats.layouts.layout import CheckpointFiles
from offline_replay.play.environments import Environment, Task, action_count
from offline_replay.sampling.dataset import Dataset, open_dataset

NAME_THE_GAME = "Pass --game, or bind atari_lib.create_atari_environment.game_name"


def find_data(
    base_dir: Path, source: Paths | Dataset | None, game: str | None
) -> tuple[Task | None, dict[str, Any]]:
    """The task, and the buffer's arguments. This reads no column."""
    if source is None:
        raise UsageError("Name the data: pass --replay_dir, or bind FixedReplayBuffer.data_dir.")
    if isinstance(source, Dataset):
        given, found = [], [checkpoint.files for checkpoint in source.checkpoints]
    else:
        given = [source] if isinstance(source, str | os.PathLike) else list(source)
        found = find_checkpoints(given)
    require_apart(base_dir, found, given)
    task, files = _choose_task(found, game)
    if len(files) == len(found):
        return task, {"data_dir": given or source}
    if isinstance(source, Dataset):
        return task, {"data_dir": source.select(games=game)}
    return task, {"data_dir": list(dict.fromkeys(str(entry.folder) for entry in files))}


def stand_in_environment(data: dict[str, Any], evaluates: bool) -> Environment:
    """For data from no known task: the sizes that an agent needs, and nothing to play."""
    if evaluates:
        raise UsageError(
            f"The data does not say which game it is from. {NAME_THE_GAME}. To train without "
            "evaluating, bind FixedReplayRunner.evaluation_steps = 0."
        )
    dataset = data["data_dir"]
    if not isinstance(dataset, Dataset):
        dataset = open_dataset(dataset, **{n: v for n, v in data.items() if n != "data_dir"})
    return SimpleNamespace(
        action_space=SimpleNamespace(n=_logged_action_count(dataset)),
        observation_space=SimpleNamespace(shape=dataset.columns["observation"][0]),
    )


def _choose_task(
    files: Sequence[CheckpointFiles], named: str | None
) -> tuple[Task | None, list[CheckpointFiles]]:
    """The task to evaluate on, and the checkpoints to train on. `named` is the user's choice."""
    named = named and (games.find_game(named) or named)
    found = sorted({entry.game for entry in files if entry.game})
    if len(found) > 1:
        if named not in found:
            raise UsageError(f"The data holds several games: {', '.join(found)}. {NAME_THE_GAME}.")
        files = [entry for entry in files if entry.game == named]
    name = named or next(iter(found), None)
    action_sets = {_has_full_action_set(entry) for entry in files} - {None}
    if len(action_sets) > 1:
        raise UsageError(
            "Part of the data numbers actions in the full set of 18, and part in the game's "
            "own set. Train on one part, or export both to one format."
        )
    return Task(name, any(action_sets)) if name else None, list(files)


def _has_full_action_set(files: CheckpointFiles) -> bool | None:
    try:
        return files.has_full_action_set(read_metadata(files))
    except DatasetError:  # Opening the data reports it, or skips it.
        return None


def require_apart(base_dir: Path, files: Sequence[CheckpointFiles], given: Sequence[Any]) -> None:
    """A run never writes under a path given as data, or in any folder of checkpoint files."""
    folders = {Path(entry.folder.path) for entry in files if entry.folder.is_local}
    folders |= {Path(path).expanduser() for path in given if "://" not in str(path)}
    base = base_dir.resolve()
    inside = [folder for folder in folders if base.is_relative_to(folder.resolve())]
    for folder in (base / "checkpoints", base, *base.parents):
        if any(folder.glob("$store$_action_ckpt.*")):
            inside.append(folder)
    if inside:
        cause = f"a run there would write in the folder of the dataset at {min(inside)}"
        raise DatasetError(base_dir, cause, "Choose a --base_dir outside the data")


def _logged_action_count(dataset: Dataset) -> int:
    """How many actions the data's metadata states, or else how many it shows."""
    shape, dtype = dataset.columns["action"]
    if shape != () or not np.issubdtype(dtype, np.integer):
        raise UsageError(
            f"These agents choose among discrete actions, and the data's are {np.dtype(dtype)} "
            f"of shape {shape}. Sample it with FixedReplayBuffer for an agent of your own."
        )
    lowest, highest = _action_range(dataset)
    if lowest < 0:
        raise UsageError(f"The data holds the action {lowest}. Number actions from 0.")
    return max([highest + 1, *_stated_action_counts(dataset)])


def require_fit(dataset: Dataset, environment: Environment, task: Task | None) -> None:
    name = task.name if task else "the environment"
    logged, offered = _logged_action_count(dataset), action_count(environment)
    others = set(dataset.games) - {name}
    stated = _stated_action_counts(dataset)
    if not stated and not (task and task.full_action_set):
        stated = {len(games.minimal_actions(game)) for game in others if games.find_game(game)}
    if logged > offered or stated - {offered}:
        count = max(stated - {offered}, default=logged)
        raise UsageError(
            f"The data has {count} actions and {name} has {offered}. "
            f"Name the game that it was played on. {NAME_THE_GAME}."
        )
    shape = dataset.columns["observation"][0]
    if np.prod(shape) != np.prod(environment.observation_space.shape):
        raise UsageError(
            f"The data's observations have shape {shape}, and those of {name} "
            f"{environment.observation_space.shape}. {NAME_THE_GAME}."
        )
    if others and task:
        warn(f"The data is from {min(others)}, and the agent will be evaluated on {name}.")
    elif logged < offered and not dataset.games:
        warn(f"The data uses only {logged} of the {offered} actions of {name}. Is it that game?")
    if task and task.is_atari and any(c.rewards_clipped is False for c in dataset.checkpoints):
        warn("The data's rewards are not clipped, and the published settings assume they are.")


def _stated_action_counts(dataset: Dataset) -> set[int]:
    records = (checkpoint.metadata for checkpoint in dataset.checkpoints)
    return {record.num_actions for record in records if record and record.num_actions}


def _action_range(dataset: Dataset) -> tuple[int, int]:
    """Rows that are not steps hold action 0, so whole columns will do."""
    columns = [checkpoint.columns["action"] for checkpoint in dataset.checkpoints]
    return min(int(c.min()) for c in columns), max(int(c.max()) for c in columns)
