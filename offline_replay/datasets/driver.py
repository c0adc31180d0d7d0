"""The driver of every import: it locks the folder, resumes, records the source, writes and reports.

An importer only yields episodes, and hands them to an `Output`:

    folder = output_folder.logs_folder(out_dir, path, format)
    recipe = {"content": digest_of([path])}  # all that decides what is written
    with open_output(path, folder, format, "My format", recipe) as output:
        if 0 in output.earlier:
            output.reuse(0)
        else:
            output.write_suffix(0, my_episodes(path), stack_size=4, settings={})
        return output.report()

For a source whose episodes belong to no suffix of their own, see `Output.suffix_set`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.datasets import output_folder
from offline_replay.datasets.suffix_writing import Imported, write_all, writing_suffix
from offline_replay.errors import DatasetError, UsageError, explaining, warn, writing_to
from offline_replay.replay.episodes.standalone import standalone_path
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.writing.suffix_files import overfills
from offline_replay.storage.formats.writing.writer import ReplayWriter, add_record
from offline_replay.system.progress import progress_bar

_READ_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class ImportReport:
    """What an import left in `folder`. The counts include the suffixes that were reused."""

    folder: Path
    suffixes: tuple[int, ...]
    reused: tuple[int, ...]
    steps: int
    episodes: int
    frames_without: dict[str, int]  # Atari-HEAD only: "action", "image" and "reward"
    partial: tuple[int, ...] = ()  # the suffixes of which a download holds only a part

    def __str__(self) -> str:
        text = (
            f"{self.folder}: steps {self.steps:,}, episodes {self.episodes:,}, "
            f"suffixes {len(self.suffixes)}"
        )
        if self.reused:
            text += f", {len(self.reused)} from an earlier import"
        if self.partial:
            text += f", {len(self.partial)} only in part"
        return text


@contextlib.contextmanager
def open_output(
    path: object,
    folder: Path,
    format: str,
    source: str,
    recipe: Mapping[str, Any],
    parts: Iterable[object] = (),
    command: str = "import",
) -> Iterator[Output]:
    """Takes over a folder for one import, and marks it as unfinished until the block ends well.

    Args:
        path: The data that is read, for errors.
        folder: What `output_folder.logs_folder` returned.
        format: "dopamine" or "packed".
        source: The name of the kind of data, which each suffix records.
        recipe: All that decides the output, which each suffix records too.
        parts, command: As for `unfinished.marking`.

    Raises:
        DatasetError: The folder holds a damaged suffix, or one of another source or recipe.
    """
    output_folder.require_sound_files(folder)
    # Asked before locking too, so as to leave no lock in someone else's folder.
    output_folder.settings_of_same_import(folder, source, recipe)
    with writing_to(folder), output_folder.taking_over(folder, command, parts):
        earlier = output_folder.settings_of_same_import(folder, source, recipe)
        yield Output(path, folder, format, source, recipe, earlier)


@dataclasses.dataclass
class Output:
    """The locked folder of an import. Several threads may write a suffix each.

    Attributes:
        earlier: The settings of each suffix that this import finished in an earlier call.
        finished: The settings of each suffix that this call has written or reused.
    """

    path: object
    folder: Path
    format: str
    source: str
    recipe: Mapping[str, Any]
    earlier: dict[int, dict[str, Any]]
    finished: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def reuse(self, suffix: int) -> None:
        """Counts an earlier suffix as a part of this import."""
        self.finished[suffix] = self.earlier[suffix]

    def write_suffix(
        self,
        suffix: int,
        episodes: Iterable[Imported],
        *,
        settings: dict[str, Any],
        **options: Any,
    ) -> None:
        """Writes one suffix, which appears whole or not at all.

        Args:
            suffix: Its number.
            episodes: What the importer yields.
            settings: What to record beside the source, the recipe and the counts. The importer
                may add to it until `episodes` ends.
            options: As for `writing_suffix`.
        """
        recorded = self.with_source(settings)
        with writing_suffix(
            self.folder, suffix, self.format, settings=recorded, **options
        ) as writer:
            counts = write_all(writer, episodes)
            writer.settings.update(settings | counts)
        self.finished[suffix] = writer.settings

    def write_checked_suffix(
        self,
        suffix: int,
        episodes: Iterable[Imported],
        check: Callable[[Path], None],
        *,
        run: str,
        **options: Any,
    ) -> None:
        """As `write_suffix`, for a packed file that appears only if `check(file)` returns.

        It then takes the place of any file of that suffix, at once.
        """
        with tempfile.TemporaryDirectory(prefix=output_folder.STAGING, dir=self.folder) as staging:
            hidden_folder = Path(staging, run)  # A file takes its run from its folder's name.
            hidden_folder.mkdir()
            hidden = dataclasses.replace(self, folder=hidden_folder, finished={})
            hidden.write_suffix(suffix, episodes, run=run, **options)
            file = standalone_path(hidden_folder, suffix)
            check(file)
            file.replace(standalone_path(self.folder, suffix))
        self.finished[suffix] = hidden.finished[suffix]

    def suffix_set(
        self, stack_size: int | None, *, settings: dict[str, Any], **options: Any
    ) -> SuffixSet:
        """Returns a context in which episodes can be spread over suffixes as they come."""
        return SuffixSet(self, stack_size, settings=self.with_source(settings), **options)

    def with_source(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns `settings` with the source and the recipe, by which a later call resumes."""
        return settings | {"source": self.source, "recipe": self.recipe}

    def report(self) -> ImportReport:
        """Returns the totals of the finished suffixes. Raises a DatasetError if there are none."""
        if not self.finished:
            cause = "nothing in it can be imported"
            raise DatasetError(self.path, cause, "Copy or download it again")
        others = sorted(self.earlier.keys() - self.finished.keys())
        if others:
            warn(
                f"{self.folder} also holds suffixes {others}, from an earlier import. "
                "They are kept."
            )
        frames_without: collections.Counter[str] = collections.Counter()
        for settings in self.finished.values():
            frames_without.update(settings.get("frames_without", {}))
        return ImportReport(
            folder=self.folder,
            suffixes=tuple(sorted(self.finished)),
            reused=tuple(sorted(self.finished.keys() & self.earlier.keys())),
            steps=sum(settings["steps"] for settings in self.finished.values()),
            episodes=sum(settings["episodes"] for settings in self.finished.values()),
            frames_without=dict(frames_without),
        )


class SuffixSet:
    """The suffixes that an import has open. An error drops them, so a visible one is whole."""

    def __init__(self, output: Output, stack_size: int | None, **writer_options: Any) -> None:
        self._output = output
        self._stack_size = stack_size
        self._options = writer_options
        self._open: dict[int, tuple[ReplayWriter, contextlib.ExitStack]] = {}

    def add(self, suffix: int, episode: EpisodeRecord, **settings: Any) -> None:
        """Adds an episode and settings to a suffix. Raises a DatasetError if it does not fit."""
        if suffix not in self._open:
            self._begin(suffix, self._stack_size_for(episode))
        writer, _ = self._open[suffix]
        try:
            add_record(writer, episode)
        except UsageError as error:
            cause = f"an episode cannot be stored ({str(error).rstrip('.')})"
            remedy = "Correct that episode at its source"
            raise DatasetError(self._output.path, cause, remedy) from None
        writer.settings["steps"] += len(episode)
        writer.settings["episodes"] += 1
        writer.settings.update(settings)

    def add_in_order(
        self, episodes: Iterable[tuple[int, EpisodeRecord]], rows_per_suffix: int, **settings: Any
    ) -> None:
        """Fills the next free suffixes with episodes, each given with its place in the source.

        Each suffix notes where a later import goes on, which `next_episode` reads back.
        """
        suffix = max([*self._output.earlier, *self._output.finished], default=-1) + 1
        rows = 0
        for position, episode in episodes:
            stack_size = self._stack_size_for(episode)
            if overfills(rows, len(episode), stack_size, rows_per_suffix):
                self.finish()
                suffix += 1
                rows = 0
            self.add(suffix, episode, next_episode=position + 1, **settings)
            rows += stack_size - 1 + len(episode)
        self.finish()

    def finish(self) -> None:
        """Closes every open suffix, which makes it visible."""
        for suffix in sorted(self._open):
            writer, block = self._open.pop(suffix)
            block.close()
            self._output.finished[suffix] = writer.settings

    def __enter__(self) -> SuffixSet:
        return self

    def __exit__(self, *exception: object) -> None:
        for writer, block in self._open.values():
            writer.discard()
            block.close()

    def _begin(self, suffix: int, stack_size: int) -> None:
        output = self._output
        writing = writing_suffix(
            output.folder, suffix, output.format, stack_size=stack_size, **self._options
        )
        block = contextlib.ExitStack()
        writer = block.enter_context(writing)
        writer.settings.update(steps=0, episodes=0)
        self._open[suffix] = (writer, block)

    def _stack_size_for(self, episode: EpisodeRecord) -> int:
        if self._stack_size is not None:
            return self._stack_size
        observations = episode.columns["observation"]
        if observations.ndim == 3 and observations.dtype == np.uint8:  # grey frames
            return 4
        return 1


def next_episode(suffixes: Mapping[int, Mapping[str, Any]]) -> int:
    """Returns the place of the first episode that `add_in_order` has not put in these suffixes."""
    return max((settings["next_episode"] for settings in suffixes.values()), default=0)


def digest_of(files: Iterable[Path]) -> str:
    """Returns a digest of the files' bytes, whatever their names, dates or place."""
    files = list(files)
    digest = hashlib.sha256()
    total = sum(path.stat().st_size for path in files if path.exists())
    with progress_bar("Identifying the source", total, "B") as bar:
        for path in files:
            with (
                explaining(path, "it cannot be read", "Copy it again", OSError),
                path.open("rb") as file,
            ):
                while block := file.read(_READ_BYTES):
                    digest.update(block)
                    bar.update(len(block))
                digest.update(file.tell().to_bytes(8, "little"))
    return digest.hexdigest()[:32]
