"""Turns many shards into packed runs, from the web or from a folder."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.unplugged import catalogue, conversion
from offline_replay.datasets.unplugged.episodes import check_rewards
from offline_replay.datasets.unplugged.reward_check import RewardCheck, require_agreement
from offline_replay.errors import MissingFileError, UsageError, require_positive
from offline_replay.replay.episodes.standalone import require_in_view
from offline_replay.storage.formats.file_choice import Names, choose
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.metadata import PARTIAL_DOWNLOAD
from offline_replay.storage.formats.reward_rows import EARNED
from offline_replay.storage.formats.writing.options import check_options
from offline_replay.storage.formats.writing.publishing import local_folder
from offline_replay.system.all_cores import OnProgress, run_on_all_cores
from offline_replay.system.resources import available_memory, core_count

_MEMORY_A_WORKER = 500_000_000


def download(
    game: str,
    out_dir: str | os.PathLike[str],
    *,
    runs: Names = None,
    suffixes: Names = None,
    steps_per_suffix: int | None = None,
    mirror: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    rewards: str = "earned",
) -> driver.ImportReport:
    """Streams RL Unplugged's edition of the DQN Replay Dataset into standalone packed files.

    A second call skips the suffixes that hold all that it asks for, and replaces smaller parts.

    Args:
        game: One of the edition's 46 games, as in "Pong".
        out_dir: The files go in its folder GAME/RUN.
        runs, suffixes: As in 1, [1, 2] or "0-9,49". The default is all: 5 runs of 50 suffixes.
        steps_per_suffix: Stops each transfer after the episode that reaches this many steps. The
            file is marked as a part, and selections that need more of it are refused.
        mirror: The URL or path of a folder that holds GAME/run_R-NNNNN-of-00050, to use in place
            of the published one.
        workers: How many shards to work on at a time. The default is one for each core.
        rewards: "earned" puts each reward on the step that earned it. "published" leaves it a row
            early, as RL Unplugged has it, for comparing with papers that used those rows.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.

    Example:
        download("Pong", "data", runs=1, suffixes="0-9")
        download("Pong", "data", runs=1, steps_per_suffix=10_000)  # about 1%
    """
    if steps_per_suffix is not None:
        require_positive(steps_per_suffix=steps_per_suffix)
    place = Location.parse(catalogue.ADDRESS)
    if mirror is not None:
        place = _place("mirror", mirror)
    shards = choose(catalogue.published(game, place), None, runs, suffixes)
    try:
        return _convert_all(
            shards,
            place,
            out_dir,
            4,
            rewards,
            workers,
            is_download=True,
            enough_steps=steps_per_suffix,
        )
    except MissingFileError as error:
        if mirror is None:
            raise
        remedy = f"The mirror must be the folder that holds {shards[0].game}/, with this shard"
        raise MissingFileError(error.path, error.cause, remedy) from None


def import_unplugged(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    game: str | None = None,
    runs: Names = None,
    suffixes: Names = None,
    stack_size: int = 4,
    workers: int | None = None,
    rewards: str = "earned",
) -> driver.ImportReport:
    """Turns RL Unplugged's Atari shards, of either edition, into standalone packed files.

    A second call skips the suffixes that are finished, and refuses those of other content.

    Args:
        source: A shard, a game's folder of shards, or a folder of games.
        out_dir: The files go in its folder GAME/RUN.
        game: The game to take, and that of shards whose folder is not named after one.
        runs, suffixes: As in 1, [1, 2] or "0-9,49". The default is all that are there.
        stack_size: The stack that episodes are padded for.
        workers: How many shards to work on at a time. The default is one for each core.
        rewards: "earned" puts each reward on the step that earned it. "published" leaves it a row
            early, as RL Unplugged has it, for comparing with papers that used those rows.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.
    """
    check_options(stack_size=stack_size, game=game)
    place = _place("source", source)
    shards = choose(catalogue.at_hand(place, game), None, runs, suffixes)
    return _convert_all(
        shards, place, out_dir, int(stack_size), rewards, workers, is_download=False
    )


def _place(name: str, path: object) -> Location:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"{name} must be a path or a URL, not {path!r}.")
    return Location.parse(path)


def _convert_all(
    shards: Sequence[catalogue.Shard],
    source: Location,
    out_dir: str | os.PathLike[str],
    stack_size: int,
    rewards: str,
    workers: int | None,
    is_download: bool,
    enough_steps: int | None = None,
) -> driver.ImportReport:
    if workers is None:
        workers = max(1, min(core_count(), available_memory() // _MEMORY_A_WORKER))
    require_positive(workers=workers)
    check_rewards(rewards)
    root = local_folder(out_dir)
    local_source = None
    if source.is_local:
        local_source = source.path
    folders = {}
    for game, run in sorted({(shard.game, shard.run) for shard in shards}):
        folders[game, run] = output_folder.logs_folder(root / game / run, local_source, "packed")
    for folder in folders.values():
        require_in_view(folder, root)
    command = "import"
    if is_download:
        command = "download"

    outputs: dict[tuple[str, str], driver.Output] = {}

    def is_reused(shard: catalogue.Shard) -> bool:
        earlier = outputs[shard.game, shard.run].earlier.get(shard.suffix)
        return earlier is not None and _holds_enough(earlier, enough_steps)

    def finish(shard: catalogue.Shard, on_progress: OnProgress) -> dict[str, Any]:
        output = outputs[shard.game, shard.run]
        if shard.suffix in output.earlier:
            _require_same_shard(shard, output, is_published=is_download and not source.is_local)
        if is_reused(shard):
            output.reuse(shard.suffix)
        else:
            _import_shard(shard, output, check, on_progress, enough_steps)
        return output.finished[shard.suffix]

    with contextlib.ExitStack() as locks:
        for (game, run), folder in folders.items():
            recipe = {"game": game, "run": run, "stack_size": stack_size, "rewards": rewards}
            suffixes = [shard.suffix for shard in shards if (shard.game, shard.run) == (game, run)]
            asked = _asked_for(suffixes, enough_steps)
            opening = driver.open_output(
                source, folder, "packed", conversion.SOURCE, recipe, asked, command
            )
            outputs[game, run] = locks.enter_context(opening)
        to_check = []
        if rewards == EARNED:
            to_check = [shard for shard in shards if not is_reused(shard)]
        check = RewardCheck(to_check)
        description = f"{command.capitalize()}ing {len(shards)} shards"
        written = run_on_all_cores(finish, shards, description, workers)
    partial = []
    for shard, settings in zip(shards, written, strict=True):
        if PARTIAL_DOWNLOAD in settings:
            partial.append(shard.suffix)
    return driver.ImportReport(
        folder=Path(os.path.commonpath(list(folders.values()))),
        suffixes=tuple(shard.suffix for shard in shards),
        reused=tuple(shard.suffix for shard in shards if is_reused(shard)),
        steps=sum(settings["steps"] for settings in written),
        episodes=sum(settings["episodes"] for settings in written),
        frames_without={},
        partial=tuple(partial),
    )


def _asked_for(suffixes: list[int], enough_steps: int | None) -> list[str]:
    """What marks the folder as unfinished. Parts do not finish a full download that was stopped."""
    asked = [f"a part of {suffix}" for suffix in suffixes]
    if enough_steps is None:
        asked += map(str, suffixes)
    return asked


def _holds_enough(settings: Mapping[str, Any], enough_steps: int | None) -> bool:
    if PARTIAL_DOWNLOAD not in settings:
        return True
    return enough_steps is not None and settings["steps"] >= enough_steps


def _require_same_shard(shard: catalogue.Shard, output: driver.Output, is_published: bool) -> None:
    settings = output.earlier[shard.suffix]
    # A published shard never changes, so a finished download is not asked for again.
    if not (is_published and settings["shard"] == str(shard.location)):
        conversion.require_same_content(shard, output.folder, settings)


def _import_shard(
    shard: catalogue.Shard,
    output: driver.Output,
    check: RewardCheck,
    on_progress: OnProgress,
    enough_steps: int | None,
) -> None:
    is_checked = check.first_shard.get(shard.game) == shard
    hold_until = None
    if not is_checked:
        hold_until = check.passed.get(shard.game)
    rewards = output.recipe["rewards"]
    reading = conversion.reading(
        shard, output.folder, rewards, on_progress, hold_until, enough_steps
    )
    with reading as (settings, episodes):
        options: dict[str, Any] = {
            "settings": settings,
            "run": shard.run,
            "game": shard.game,
            "stack_size": output.recipe["stack_size"],
            "rewards_clipped": True,
            "on_progress": lambda packed: on_progress(conversion.share_done(packed)),
        }
        if is_checked:
            play_some = functools.partial(require_agreement, shard)
            output.write_checked_suffix(shard.suffix, episodes, play_some, **options)
            check.passed[shard.game].set()
        elif shard.suffix in output.earlier:  # a smaller part, which stays until this is whole
            output.write_checked_suffix(shard.suffix, episodes, lambda _: None, **options)
        else:
            output.write_suffix(shard.suffix, episodes, **options)
