"""Imports an archive: picks its trials, reuses finished ones, and converts the rest at once."""

import collections
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.atari_head import conversion
from offline_replay.datasets.atari_head.archive import Archive, Trial
from offline_replay.datasets.atari_head.frames import dopamine_frame
from offline_replay.datasets.atari_head.steps import projection
from offline_replay.datasets.cached_download import cached_download
from offline_replay.errors import DatasetError, UsageError, require_flags, require_one_of, warn
from offline_replay.storage import migrations
from offline_replay.storage.formats import games
from offline_replay.storage.formats.web import Client
from offline_replay.storage.formats.writing.options import check_options, given
from offline_replay.storage.formats.writing.publishing import as_path
from offline_replay.system.progress import progress_bar
from offline_replay.system.resources import core_count

ZENODO = "https://zenodo.org/record/3451402/files"
TRIALS = ("regular", "highscore", "all")


def import_atari_head(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    trials: str = "regular",
    frame_skip: int = 4,
    all_phases: bool = False,
    bridge_gaps: bool = False,
    frame_processor: conversion.FrameProcessor = dopamine_frame,
    reward_processor: conversion.RewardProcessor = conversion.clipped,
    stack_size: int = 4,
    game: str | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
    url: str = ZENODO,
    format: str = "dopamine",
) -> driver.ImportReport:
    """Writes Atari-HEAD's human play as replay logs, one suffix for each trial.

    Args:
        source: A zip, its unpacked folder, or the name of a game to download.
        out_dir: The logs go in its folder replay_logs. A second call reuses finished suffixes.
        trials: "regular", "highscore" or "all".
        frame_skip: How many emulator frames make a step.
        all_phases: Keeps each phase of the skip, as separate episodes.
        bridge_gaps: Keeps an episode whole across a frame with no action or no image.
        frame_processor: Makes an observation from an RGB frame and the one before it.
        reward_processor: Gets the sum of a step's rewards. Several threads call the two
            processors, so they must keep no state.
        stack_size: The stack that episodes are padded for.
        game: The game, where the archive's names do not tell.
        workers: How many trials to convert at a time. The default is one for each core.
        skip_bad: Leaves out each damaged trial with a warning.
        url: The address of a folder that holds GAME.zip.
        format: "dopamine" for replay logs, or "packed" for packed files in `out_dir` itself.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.
    """
    require_one_of("trials", trials, TRIALS)
    check_options(
        frame_skip=given("frame_skip", frame_skip),
        stack_size=given("stack_size", stack_size),
        url=given("url", url),
        workers=workers,
        game=game,
    )
    require_flags(all_phases=all_phases, bridge_gaps=bridge_gaps, skip_bad=skip_bad)
    if not (callable(frame_processor) and callable(reward_processor)):
        raise UsageError("frame_processor and reward_processor must be functions.")
    folder = output_folder.logs_folder(out_dir, source, format)
    archive = Archive(_fetched(source, url))
    chosen = _choose(archive, trials)
    recipe = conversion.Recipe(
        game=_game(archive, game),
        frame_skip=int(frame_skip),
        all_phases=bool(all_phases),
        bridge_gaps=bool(bridge_gaps),
        stack_size=int(stack_size),
        frame_processor=frame_processor,
        reward_processor=reward_processor,
    )
    projection(recipe.game)  # Loads the emulator once, before there are threads.
    description = recipe.describe()
    names = [trial.stem.name for trial in chosen]
    with driver.open_output(
        archive.path, folder, format, conversion.SOURCE, description, names
    ) as output:
        with progress_bar(f"Importing {recipe.game}", None, "frame") as bar:
            reader = conversion.TrialReader(archive, recipe, folder, threading.Event(), bar.update)
            _import_trials(reader, chosen, output, workers or core_count(), skip_bad)
        report = output.report()
    migrations.warn_of_missing_digests(folder, output.finished)
    _warn_of_gaps(archive.path, report, list(output.finished.values()))
    return report


def _warn_of_gaps(path: Path, report: driver.ImportReport, trials: list[dict[str, Any]]) -> None:
    counts = [f"{count:,} no {what}" for what, count in report.frames_without.items() if count]
    if counts:
        warn(
            f"{path}: some frames are incomplete ({', '.join(counts)}). A step that falls on a "
            "frame with no action or no image is left out, and a null reward counts as 0."
        )
    unmarked = [trial["trial"] for trial in trials if not trial.get("has_episode_ids", True)]
    if unmarked:
        warn(
            f"{path}: no frame has an episode_id in {', '.join(sorted(unmarked))}. Such a "
            "trial is taken for one cut episode, with no terminal even if a game ended in it."
        )


def _import_trials(
    reader: conversion.TrialReader,
    trials: list[Trial],
    output: driver.Output,
    workers: int,
    skip_bad: bool,
) -> None:
    """Imports trials side by side, each as its earlier suffix or else the next free one."""
    suffix_of = {settings.get("trial"): suffix for suffix, settings in output.earlier.items()}
    free_suffixes = (suffix for suffix in itertools.count() if suffix not in output.earlier)
    # Threads suffice, since bzip2, PNG, OpenCV and deflate all let go of the interpreter.
    with ThreadPoolExecutor(workers) as pool:
        try:
            jobs = []
            for trial in trials:
                suffix = suffix_of.get(trial.stem.name)
                if suffix is None:
                    suffix = next(free_suffixes)
                jobs.append(pool.submit(_import_trial, reader, trial, output, suffix))
            for job in as_completed(jobs):
                try:
                    job.result()
                except DatasetError as error:
                    if not skip_bad or error.path == str(output.folder):
                        raise
                    warn(f"Skipped a trial. {error.path}: {error.cause}.")
        except BaseException:
            reader.stop.set()
            pool.shutdown(cancel_futures=True)
            raise


def _import_trial(
    reader: conversion.TrialReader, trial: Trial, output: driver.Output, suffix: int
) -> None:
    labels = reader.archive.labels(trial)
    if suffix in output.earlier:
        if not reader.is_source_of(trial, labels, output.earlier[suffix]):
            cause = f"its suffix {suffix} came from another version of trial {trial.stem.name}"
            raise DatasetError(output.folder, cause, output_folder.USE_ANOTHER_FOLDER)
        output.reuse(suffix)
        return
    recipe = reader.recipe
    with reader.reading(trial, labels) as (settings, steps):
        output.write_suffix(
            suffix,
            steps,
            settings=settings,
            stack_size=recipe.stack_size,
            game=recipe.game,
            num_actions=len(games.minimal_actions(recipe.game)),
            rewards_clipped=recipe.rewards_clipped,
        )


def _fetched(source: str | os.PathLike[str], url: str) -> Path:
    """Returns the archive's local path, after downloading it if `source` names a game."""
    if "://" in str(source):
        raise UsageError(f"{source} is a URL. Name the game, and give the folder's URL as url.")
    path = as_path("source", source)
    is_a_name = isinstance(source, str) and "/" not in source and os.sep not in source
    if path.exists() or not is_a_name or games.find_game(str(source)) is None:
        if url != ZENODO:
            raise UsageError(f"url is for a game to download, and {path} is a path. Leave it out.")
        return path
    if "?" in Client.for_url(url)[1]:
        raise DatasetError(url, "names cannot be put after a query", "Leave out the ? and the rest")
    return cached_download(f"{url.rstrip('/')}/{games.rom_id(str(source))}.zip")


def _choose(archive: Archive, which: str) -> list[Trial]:
    if not archive.trials:
        cause = "it holds no trial, which is a STEM.txt beside a STEM.tar.bz2"
        raise DatasetError(archive.path, cause, "Name an Atari-HEAD GAME.zip or its folder")
    chosen = archive.trials
    if which != "all":
        wants_highscore = which == "highscore"
        chosen = [trial for trial in chosen if trial.highscore == wants_highscore]
    if not chosen:
        raise DatasetError(archive.path, f"it holds no {which} trial", "Try trials=all")
    names = collections.Counter(trial.stem.name for trial in chosen)
    for name, count in names.items():
        if count > 1:
            raise DatasetError(archive.path, f"it holds trial {name} twice", "Remove one copy")
    return chosen


def _game(archive: Archive, named: str | None) -> str:
    """Returns the game that the user, the archive's folders or its own name tells."""
    inside = set()
    for trial in archive.trials:
        for folder_name in trial.stem.parent.parts:
            game = games.find_game(folder_name)
            if game:
                inside.add(game)
    if len(inside) > 1:
        cause = f"it holds several games ({', '.join(sorted(inside))})"
        raise DatasetError(archive.path, cause, "Import each game's folder on its own")
    if named is not None:
        return games.find_game(games.rom_id(named)) or named
    if inside:
        return inside.pop()
    path = archive.path.absolute()
    if path.name.lower() == "highscore":
        game = games.find_game(path.parent.name)
    else:
        game = games.find_game(path.stem)
    if game is None:
        raise DatasetError(path, "its name does not tell the game", "Give it, as in game=MsPacman")
    return game
