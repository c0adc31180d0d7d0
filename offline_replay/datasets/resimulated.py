"""Writes a copy of a selection with the columns, and any other frames, that playing again gives."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.export import export_suffix
from offline_replay.datasets.spooled_frames import SpooledFrames
from offline_replay.envs import played, roms
from offline_replay.envs.atari import Preprocessing, rendering_rules
from offline_replay.envs.resimulation.following import chosen_rom, resimulate
from offline_replay.errors import DatasetError, UsageError, require_positive, writing_to
from offline_replay.replay.episodes.checkpoint import Checkpoint
from offline_replay.replay.episodes.corpus import Corpus
from offline_replay.replay.episodes.episode import Episode
from offline_replay.replay.episodes.scores import RAW_REWARD
from offline_replay.replay.episodes.selection import Selection
from offline_replay.replay.episodes.standalone import (
    standalone_metadata,
    standalone_path,
    standalone_suffixes,
)
from offline_replay.storage.formats.games import find_game
from offline_replay.system.all_cores import OnProgress
from offline_replay.system.cluster import run_anywhere
from offline_replay.system.resources import core_count
from offline_replay.system.worker import Worker

FOLLOWED = "followed"
# Floats, so that an episode that was not followed can be NaN in each. They hold bytes exactly.
_COLUMNS = {RAW_REWARD: ((), "float32"), "lives": ((), "float32"), "ram": ((128,), "float16")}
_WORTH_A_PROCESS = 4000  # steps
_FOLLOWING = 0.9  # its share of the work; the rest is writing


class _Replayed(NamedTuple):
    """What playing one episode again gave."""

    outcome: str  # FOLLOWED, or else a reason, and then the other two are empty
    columns: dict[str, Any]
    rom_md5: str | None


class _Rendering(NamedTuple):
    """The frames to write in place of the logged ones. These are the arguments of `render`."""

    observation: str
    pool_frames: bool | None

    def rules(self) -> dict[str, Any]:
        return rendering_rules(self.observation, self.pool_frames)

    def frame_shape(self) -> tuple[int, ...]:
        return Preprocessing(**self.rules()).frame_shape

    def for_recipe(self) -> dict[str, Any]:
        return {"shape": list(self.frame_shape()), "pool_frames": self.pool_frames}


@dataclasses.dataclass(frozen=True)
class _Job:
    """The selected episodes of one checkpoint."""

    part: Selection
    folder: Path
    names: tuple[str, ...]
    rom: str | None
    rendering: _Rendering | None
    recipe: dict[str, Any] = dataclasses.field(repr=False)

    def earlier_outcomes(self) -> dict[str, int] | None:
        """Returns the outcomes in the finished file, or None if it is still to be written.

        Raises:
            DatasetError: The file is there, and another recipe made it.
        """
        suffix = self.part.checkpoints[0].suffix
        path = standalone_path(self.folder, suffix)
        if not path.exists():
            return None
        settings = getattr(standalone_metadata(self.folder, suffix), "settings", {})
        if settings.get("recipe") != self.recipe:
            cause = "it was made from other episodes, or with another --ram or --rom"
            raise DatasetError(path, cause, "Choose another OUT_DIR, or delete it")
        return dict(settings["outcomes"])


def write_resimulated(
    dataset: Selection,
    root: Path,
    folder_of: Mapping[Checkpoint, Path],
    *,
    ram: bool,
    rom: str | None,
    observation: str | None,
    unpooled: bool,
    workers: int | None,
    scheduler: str | None,
) -> dict[str, collections.Counter[str]]:
    """Writes each checkpoint's selected episodes as a packed file, with the emulator's columns.

    Args:
        dataset: The episodes to play again.
        root: The folder that holds all output.
        folder_of: The folder for each checkpoint's file.
        ram: Whether to store the emulator's RAM.
        rom: The ROM to play on, as for `resimulate`.
        observation: The shape of the frames to write, as in "64x64x3". Episodes that are not
            followed are then left out. None keeps the logged frames, and every episode.
        unpooled: Makes each of those frames from one screen, even if the logged ones are of two.
        workers: How many processes to use. None is one for each core.
        scheduler: The cluster to work on, as for `run_anywhere`.

    Returns:
        For each game, how many episodes were FOLLOWED, and how many each reason stopped.

    Raises:
        UsageError: The selection is empty, or an option is not valid.
        DatasetError: A column is missing or would be lost, or a file of another recipe is there.
    """
    if workers is None:
        workers = core_count()
    require_positive(workers=workers)
    names = tuple(name for name in _COLUMNS if ram or name != "ram")
    rendering = _rendering(observation, unpooled)
    jobs = []
    for file in np.unique(dataset.table.file).tolist():
        folder = folder_of[dataset.checkpoints[file]]
        jobs.append(_job(dataset, file, folder, names, rom, rendering))
    if not jobs:
        raise UsageError("The selection is empty, so there is nothing to resimulate.")
    for job in {job.folder: job for job in jobs}.values():
        _require_same_frames(job)
    jobs_left = sum(job.earlier_outcomes() is None for job in jobs)
    processes = 1  # for each job
    if not scheduler:
        processes = math.ceil(workers / max(1, jobs_left))
    with contextlib.ExitStack() as locks:
        for folder in sorted({job.folder for job in jobs}):
            suffixes = [job.part.checkpoints[0].suffix for job in jobs if job.folder == folder]
            locks.enter_context(output_folder.taking_over(folder, "resimulate", suffixes))
        task = functools.partial(_write, processes=processes)
        results = run_anywhere(task, jobs, "Resimulating", workers, scheduler, root)
    outcomes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for job, counts in zip(jobs, results, strict=True):
        outcomes[job.part.checkpoints[0].game or "unknown game"].update(counts)
    return outcomes


def _rendering(observation: str | None, unpooled: bool) -> _Rendering | None:
    if observation is None:
        if unpooled:
            raise UsageError("--unpooled is for --observation. Give both, or neither.")
        return None
    if unpooled:
        return _Rendering(observation, pool_frames=False)
    return _Rendering(observation, pool_frames=None)


def _require_same_frames(job: _Job) -> None:
    """The files of one folder are one run, so they must all have one kind of frame."""
    for suffix in standalone_suffixes(job.folder):
        settings = getattr(standalone_metadata(job.folder, suffix), "settings", {})
        if settings.get("recipe", {}).get("frames") != job.recipe.get("frames"):
            cause = "it was made with another --observation or --unpooled"
            raise DatasetError(standalone_path(job.folder, suffix), cause, "Choose another OUT_DIR")


def _job(
    dataset: Selection,
    file: int,
    folder: Path,
    names: tuple[str, ...],
    rom: str | None,
    rendering: _Rendering | None,
) -> _Job:
    checkpoint = dataset.checkpoints[file]
    table = dataset.table[dataset.table.file == file]
    for needed in ("observation", "reward"):
        if needed not in checkpoint.schema:
            raise checkpoint.files.missing(needed)
    taken = checkpoint.schema.keys() & names
    if taken and not checkpoint.metadata.is_resimulated:
        cause = f"it has a column {min(taken)} of its own, which would be lost"
        raise DatasetError(checkpoint.files, cause, "Call resimulate(episode) from Python instead")
    part = Selection(Corpus([checkpoint]), dataclasses.replace(table, file=table.file - file))
    game = find_game(checkpoint.game or "") or ""
    rom = chosen_rom(rom, game)
    recipe: dict[str, Any] = {"content": part.fingerprint(), "columns": [*names], "rom": None}
    if rendering is not None:
        recipe["frames"] = rendering.for_recipe()
    if game:  # A ROM that cannot be had is refused here, before any work.
        rom_file = roms.rom_file(game, played.how_played(part, game, rom=rom).rom)
        recipe["rom"] = rom_file and driver.digest_of([Path(rom_file)])
    return _Job(part, folder, names, rom, rendering, recipe)


def _write(
    job: _Job, on_progress: OnProgress = lambda _: None, *, processes: int
) -> dict[str, int]:
    """Writes a job's file unless it is there, and returns the count of each outcome."""
    earlier = job.earlier_outcomes()
    if earlier is not None:
        return earlier
    total_steps = len(job.part)
    done = 0.0

    def advance(steps: int, share: float) -> None:
        nonlocal done
        done += share * steps / total_steps
        on_progress(done)

    with (
        writing_to(job.folder),
        tempfile.TemporaryDirectory(prefix=output_folder.STAGING, dir=job.folder) as spool,
    ):
        results = _follow_all(job, Path(spool), processes, lambda steps: advance(steps, _FOLLOWING))
        outcomes = dict(collections.Counter(result.outcome for result in results))
        if job.rendering is None or FOLLOWED in outcomes:
            _export(job, results, outcomes, lambda steps: advance(steps, 1 - _FOLLOWING))
    return outcomes


def _export(
    job: _Job, results: list[_Replayed], outcomes: dict[str, int], on_steps: Callable[[int], object]
) -> None:
    """Writes a job's file, from the result of each of its episodes."""
    result_of = dict(zip(job.part.episodes, results, strict=True))
    settings = {"resimulated": 1, "recipe": job.recipe, "outcomes": outcomes}
    settings |= _how_played(job, result_of)
    part = job.part
    schema = {}
    for name in job.names:
        shape, dtype = _COLUMNS[name]
        schema[name] = (shape, np.dtype(dtype))
    if job.rendering is not None:
        schema["observation"] = (job.rendering.frame_shape(), np.dtype(np.uint8))
        is_followed = np.array([result.outcome == FOLLOWED for result in results])
        part = Selection(part.corpus, part.table[is_followed])

    def new_columns(episode: Episode) -> dict[str, Any]:
        columns = dict(result_of[episode].columns)
        for name in job.names:
            shape, dtype = schema[name]
            columns[name] = np.full((len(episode), *shape), columns.get(name, np.nan), dtype)
        return columns

    export_suffix(part, job.folder, schema, new_columns, settings, on_steps)


def _how_played(job: _Job, result_of: dict[Episode, _Replayed]) -> dict[str, Any]:
    """Returns the setting by which evaluation plays as the copy shows, if any was followed."""
    rom_of = {episode: result.rom_md5 for episode, result in result_of.items() if result.rom_md5}
    if not rom_of:
        return {}
    rules = played.stated_rules(job.part.checkpoints[0])
    if job.rendering is not None:
        rules |= job.rendering.rules()
    longest = max(rom_of, key=len)  # A short episode may follow on either of a game's ROMs.
    return played.as_settings(rom_of[longest], **rules)


def _follow_all(
    job: _Job, spool: Path, processes: int, on_steps: Callable[[int], object]
) -> list[_Replayed]:
    """Plays each episode of a job again, and returns the results in order.

    Any new frames wait in the folder `spool` until they are written.
    """
    episodes = job.part.episodes
    lengths = episodes.lengths
    make_follower = functools.partial(_follower, job, spool)
    processes = min(processes, len(job.part) // _WORTH_A_PROCESS)
    if not processes:
        follow = make_follower()
        return [follow(number) for number in range(len(episodes))]

    # Each process takes a stretch of episodes, because one may need the end of the one before.
    first_steps = lengths.cumsum() - lengths
    process_of = first_steps * processes // len(job.part)
    stretches = [np.flatnonzero(process_of == number).tolist() for number in np.unique(process_of)]

    def follow_stretch(numbers: list[int], worker: Worker) -> list[_Replayed]:
        found = []
        for number in numbers:
            worker.send(number)
            found.append(worker.receive())
            on_steps(lengths[number])
        return found

    results = []
    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as cleanup:
        workers = []
        for _ in stretches:
            worker = Worker(make_follower, "use fewer --workers")
            cleanup.callback(worker.close)
            workers.append(worker)
        for found in threads.map(follow_stretch, stretches, workers):
            results += found
    return results


def _follower(job: _Job, spool: Path) -> Callable[[int], _Replayed]:
    """Returns a function that plays the job's episode of a given number again."""
    episodes = job.part.episodes

    def follow(number: int) -> _Replayed:
        again = resimulate(episodes[number], job.rom, show_progress=False)
        if again.reason:
            return _Replayed(again.reason, {}, None)
        found = {RAW_REWARD: again.rewards, "lives": again.lives, "ram": again.ram}
        columns: dict[str, Any] = {name: found[name] for name in job.names}
        if job.rendering is not None:
            with writing_to(job.folder):
                frames = again.render(*job.rendering)
                columns["observation"] = SpooledFrames(spool / str(number), frames)
        return _Replayed(FOLLOWED, columns, again.rom_md5)

    return follow
