"""What an importer may yield, and how that becomes one suffix in either format."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offline_replay.datasets.output_folder import STAGING, USE_ANOTHER_FOLDER
from offline_replay.errors import DatasetError
from offline_replay.replay.episodes.standalone import pack_standalone, standalone_path
from offline_replay.storage.formats.discovery import checkpoints_in
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.writing.writer import ExactWriter, ReplayWriter, add_record
from offline_replay.system.all_cores import OnProgress


class ImportedStep(NamedTuple):
    """One step, from an importer whose episodes need not fit in memory."""

    observation: Any
    action: Any
    reward: Any
    terminal: bool


class Edge(enum.Enum):
    """What such an importer yields where an episode begins or ends in an unusual way."""

    CUT_START = enum.auto()  # before the first step
    CUT_END = enum.auto()  # after the last step; nothing happens if that was a terminal
    TIMEOUT = enum.auto()  # after the last step


# What an importer yields: whole episodes, or their steps one at a time.
Imported = EpisodeRecord | ImportedStep | Edge


@contextlib.contextmanager
def writing_suffix(
    folder: Path,
    suffix: int,
    format: str,
    on_progress: OnProgress | None = None,
    run: str | None = None,
    **options: Any,
) -> Iterator[ReplayWriter]:
    """Gives a writer for one suffix, which appears only if the block ends well.

    Threads and processes can each write one in the same folder.

    Args:
        folder: What `output_folder.logs_folder` returned.
        suffix: The suffix's number.
        format: "dopamine" or "packed".
        on_progress: Gets the share of the packing that is done.
        run: The run that a packed file records.
        options: For a ReplayWriter if they give `dtypes`, and otherwise for an ExactWriter.

    Raises:
        DatasetError: The folder already holds this suffix.
    """
    with contextlib.ExitStack() as cleanup:
        logs = folder
        if format == "packed":
            folder.mkdir(parents=True, exist_ok=True)
            staging = tempfile.TemporaryDirectory(prefix=STAGING, dir=folder)
            logs = Path(cleanup.enter_context(staging))
        make_writer: type[ReplayWriter] = ExactWriter
        if "dtypes" in options:
            make_writer = ReplayWriter
        writer = make_writer(logs, rows_per_suffix=None, first_suffix=suffix, **options)
        cleanup.callback(writer.discard)
        yield writer
        writer.close()
        if format == "packed":
            for files in checkpoints_in(Location.parse(logs), os.listdir(logs)):
                if standalone_path(folder, suffix).exists():
                    cause = f"it already holds suffix {suffix}, and a suffix is never overwritten"
                    raise DatasetError(folder, cause, USE_ANOTHER_FOLDER)
                named = dataclasses.replace(files, run=run)
                pack_standalone(named, folder, on_progress or (lambda _: None))


def write_all(writer: ReplayWriter, episodes: Iterable[Imported]) -> dict[str, int]:
    """Writes what an importer yields, and returns the counts of steps and episodes."""
    counts = {"steps": 0, "episodes": 0}
    in_episode = False
    for item in episodes:
        if isinstance(item, ImportedStep):
            writer.add(item.observation, item.action, item.reward, item.terminal)
            counts["steps"] += 1
            if not in_episode:
                counts["episodes"] += 1
            in_episode = not item.terminal
        elif isinstance(item, EpisodeRecord):
            add_record(writer, item)
            counts["steps"] += len(item)
            counts["episodes"] += 1
        elif item is Edge.CUT_START:
            writer.mark_cut_start()
        else:
            writer.end_episode(has_end=item is Edge.TIMEOUT)
            in_episode = False
    return counts
