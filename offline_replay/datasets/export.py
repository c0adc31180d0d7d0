"""Writes a selection as Dopamine checkpoints, packed files, episode shards or Minari datasets."""

import dataclasses
import itertools
import os
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from offline_replay.credentials import without_credentials
from offline_replay.datasets import export_folder, output_folder, shard_writer
from offline_replay.datasets.minari_writing import write_minari
from offline_replay.datasets.suffix_writing import writing_suffix
from offline_replay.errors import UsageError, require_flags, require_one_of, warn
from offline_replay.replay.episodes.action_sets import ActionSet
from offline_replay.replay.episodes.checkpoint import Checkpoint, Schema
from offline_replay.replay.episodes.episode import Episode
from offline_replay.replay.episodes.selection import Selection
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.games import find_game
from offline_replay.storage.formats.layouts.layout import CORE_COLUMNS
from offline_replay.storage.formats.metadata import PARTIAL_DOWNLOAD, PUBLIC_MARK, Metadata
from offline_replay.storage.formats.reward_rows import EARNED, PUBLISHED, UNKNOWN
from offline_replay.storage.formats.writing import publishing
from offline_replay.storage.formats.writing.options import check_options
from offline_replay.storage.formats.writing.suffix_files import overfills
from offline_replay.storage.formats.writing.writer import add_record
from offline_replay.system.progress import progress_bar

FORMATS = ("dopamine", "packed", "shards", "minari")
_FORMATS_OF_OPTION = {
    "shards": ("shards",),
    "rows_per_suffix": output_folder.FORMATS,
    "stack_size": output_folder.FORMATS,
    "num_actions": ("minari",),
}
# Settings that count a file's content, or let an import or a recording go on with it. Any other is
# as true of an export.
_NOT_CARRIED = {
    "bytes",
    "checksum",
    "content",
    "episodes",
    "frames_without",
    "next_episode",
    "outcomes",
    "recipe",
    "records",
    "seed",
    "shard",
    "split",
    "steps",
    "trial_digest",
}


def export(
    dataset: Selection,
    out_dir: str | os.PathLike[str],
    format: str = "dopamine",
    *,
    shards: int | None = None,
    rows_per_suffix: int | None = None,
    stack_size: int | None = None,
    num_actions: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes a dataset's episodes to a folder that appears whole or not at all, and returns it.

    Args:
        dataset: Any selection.
        out_dir: A new or empty folder, outside the data.
        format: "dopamine" for replay logs, "packed" for standalone packed files, "shards" for
            episode shards, or "minari".
        shards: How many shards to write for each game.
        rows_per_suffix: Refills suffixes from 0, where the default keeps runs and suffixes.
        stack_size: The stack that episodes are padded for. The default is the source's.
        num_actions: For Minari, where neither the data nor its game or task tells.
        overwrite: Replaces an earlier export in `out_dir`.

    Returns:
        The folder that was written.

    Raises:
        UsageError: The selection is empty, or an option does not suit the format or the data.
        DatasetError: The data is damaged, or `out_dir` holds files that may not be replaced.

    Example:
        export(open_dataset("data/Pong/1").best_episodes(fraction=0.1), "best")
    """
    _check_options(
        format,
        shards=shards,
        rows_per_suffix=rows_per_suffix,
        stack_size=stack_size,
        num_actions=num_actions,
    )
    require_flags(overwrite=overwrite)
    if not isinstance(dataset, Selection):
        raise UsageError(f"export takes what open_dataset returns, not a {type(dataset).__name__}.")
    target = publishing.local_folder(out_dir)
    sources = (checkpoint.folder for checkpoint in dataset.checkpoints)
    publishing.require_outside(target, sources, "Export to a new folder", nor_above=True)
    games = _grouped(dataset.episodes, lambda episode: episode.game)
    if not games:
        raise UsageError("The selection is empty, so there is nothing to export.")
    if format == "shards":
        _check_shards(dataset, games, shards or 1)
    selection = dataset.describe()
    for source in selection["sources"]:
        del source["folder"]  # An export is for sharing, and the fingerprint identifies the data.
    description = {"as": format, "selection": selection}
    with (
        export_folder.staged(target, overwrite, description) as root,
        progress_bar("Exporting", len(dataset), "step") as bar,
    ):
        for name, episodes in _named(games, lambda episode: episode.game or "unknown"):
            actions = ActionSet(episodes, prefer_full=format == "shards")
            game = _GameExport(episodes, actions, dataset.columns, bar.update)
            folder = root
            if len(games) > 1:
                folder = root / name
            if format in output_folder.FORMATS:
                game.write_checkpoints(folder, format, rows_per_suffix, stack_size)
            elif format == "shards":
                game.write_shards(folder, shards or 1)
            else:
                unversioned = re.sub(r"-v[0-9]+$", "", name).lower()
                game.write_minari(root / f"{unversioned}-v0", num_actions)
    return target


def export_suffix(
    part: Selection,
    folder: Path,
    added: Schema,
    values: Callable[[Episode], dict[str, Any]],
    settings: dict[str, Any],
    on_steps: Callable[[int], object],
) -> None:
    """Writes episodes of one checkpoint as a standalone file, with more columns and settings.

    Args:
        part: The episodes.
        folder: Where the file goes.
        added: The row shape and dtype of each new column.
        values: Returns an episode's new columns.
        settings: What to record beside the checkpoint's own settings.
        on_steps: Gets the length of each episode that has been written.
    """
    episodes = list(part.episodes)
    actions = ActionSet(episodes, prefer_full=part.checkpoints[0].full_action_set)
    game = _GameExport(episodes, actions, part.columns | added, on_steps, values, settings)
    game.write_checkpoints(folder, "packed", rows_per_suffix=None, stack_size=None)


@dataclasses.dataclass(frozen=True)
class _GameExport:
    """The selected episodes of one game, and how to write them in each format."""

    episodes: list[Episode]
    actions: ActionSet
    columns: Schema
    on_steps: Callable[[int], object]
    more_columns: Callable[[Episode], dict[str, Any]] | None = None
    more_settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def write_checkpoints(
        self, folder: Path, format: str, rows_per_suffix: int | None, stack_size: int | None
    ) -> None:
        stack_size = stack_size or self._stack_size()
        if rows_per_suffix is not None:
            for suffix, episodes in enumerate(_filling(self.episodes, rows_per_suffix, stack_size)):
                self._write_suffix(folder, format, episodes, suffix, stack_size)
            return
        runs = _grouped(self.episodes, lambda episode: episode.checkpoint.folder)
        for name, run in _named(runs, lambda episode: episode.run or "run"):
            run_folder = folder
            if len(runs) > 1:
                run_folder = folder / name
            for episodes in _grouped(run, lambda episode: episode.suffix):
                self._write_suffix(run_folder, format, episodes, episodes[0].suffix, stack_size)

    def write_shards(self, folder: Path, count: int) -> None:
        folder.mkdir(exist_ok=True)
        cuts = shard_writer.even_cuts([len(episode) for episode in self.episodes], count)
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            episodes = self.episodes[start:stop]
            metadata = self._metadata(episodes)
            shard_writer.write_shard(folder, number, self._outgoing(episodes), metadata)

    def write_minari(self, folder: Path, num_actions: int | None) -> None:
        metadata = self._metadata(self.episodes)
        if num_actions is not None:
            self._require_fit(num_actions)
            metadata = dataclasses.replace(metadata, num_actions=int(num_actions))
        while folder.exists():  # two versions of one environment
            folder = folder.with_name(f"other-{folder.name}")
        write_minari(folder, self._outgoing(self.episodes), self.columns, metadata)

    def _require_fit(self, num_actions: int) -> None:
        if self.actions.size not in (None, num_actions):
            raise UsageError(f"The data has {self.actions.size} actions. Leave num_actions out.")
        shape, dtype = self.columns["action"]
        if shape or dtype.kind not in "iu":
            raise UsageError("These actions are not single whole numbers. Leave num_actions out.")
        for episode in self.episodes:
            if episode.actions.min() < 0 or episode.actions.max() >= num_actions:
                raise UsageError(f"{episode} has an action outside 0 to {num_actions - 1}.")

    def _write_suffix(
        self, run: Path, format: str, episodes: list[Episode], suffix: int, stack_size: int
    ) -> None:
        metadata = self._metadata(episodes)
        folder = run
        if format == "dopamine":
            folder = run / "replay_logs"
        with writing_suffix(
            folder,
            suffix,
            format,
            stack_size=stack_size,
            dtypes={name: dtype for name, (_, dtype) in self.columns.items()},
            **metadata.writer_arguments(),
        ) as writer:
            for episode in self._outgoing(episodes):
                add_record(writer, episode)
        if format == "dopamine":
            written = writer.folder / publishing.METADATA_NAME.format(suffix)
            written.rename(written.with_name(publishing.EXPORTED_METADATA_NAME.format(suffix)))

    def _outgoing(self, episodes: list[Episode]) -> Iterator[EpisodeRecord]:
        for episode in episodes:
            renumbered = {"action": self.actions.actions_of(episode)}
            more = {}
            if self.more_columns:
                more = self.more_columns(episode)
            columns = ChainMap(renumbered, more, episode.columns)  # type: ignore[arg-type]
            yield EpisodeRecord(columns, episode.terminated, episode.has_start, episode.has_end)
            self.on_steps(len(episode))

    def _metadata(self, episodes: list[Episode]) -> Metadata:
        checkpoints = list(dict.fromkeys(episode.checkpoint for episode in episodes))
        first = checkpoints[0]
        settings = _without_paths(_shared_settings(checkpoints)) | self.more_settings
        clipped = {checkpoint.rewards_clipped for checkpoint in checkpoints}
        if True in clipped and False in clipped:
            settings["rewards_relabelled"] = True  # so that no return is taken for a score
        if False in clipped:
            rewards_clipped = False
        elif None in clipped:
            rewards_clipped = None
        else:
            rewards_clipped = True
        game = first.game
        if game == first.environment:
            game = None
        return Metadata(
            game=game,
            environment=first.environment,
            num_actions=self.actions.size,
            full_action_set=self.actions.full,
            rewards_clipped=rewards_clipped,
            settings=settings,
        )

    def _stack_size(self) -> int:
        first = self.episodes[0].checkpoint
        if first.files.layout.is_ring:
            return first.padding + 1
        shape, dtype = self.columns["observation"]
        if len(shape) == 2 and dtype == "uint8":  # grey frames
            return 4
        return 1


def _shared_settings(checkpoints: list[Checkpoint]) -> dict[str, Any]:
    """Returns the settings that all checkpoints share, with each one's credit and caveats."""
    all_settings = [_settings_of(checkpoint) for checkpoint in checkpoints]
    first, *others = all_settings
    shared = {}
    for name, value in first.items():
        if name not in _NOT_CARRIED and all(other.get(name) == value for other in others):
            shared[name] = value
    # The source carries the credit that public data asks for.
    sources = {str(settings["source"]) for settings in all_settings if settings.get("source")}
    if sources:
        shared["source"] = "; ".join(sorted(sources))
    if any(checkpoint.metadata.rewards_relabelled for checkpoint in checkpoints):
        shared["rewards_relabelled"] = True
    if any(checkpoint.metadata.is_part for checkpoint in checkpoints):
        shared[PARTIAL_DOWNLOAD] = {"first_episodes": 0}  # A selection may have left any out.
    reward_rows = {checkpoint.metadata.reward_rows for checkpoint in checkpoints}
    if PUBLISHED in reward_rows and len(reward_rows) > 1:
        raise UsageError(
            "One file would hold both rewards that are a row early, as --rewards=published "
            "leaves them, and others. Export the two kinds apart."
        )
    for kind in (UNKNOWN, PUBLISHED, EARNED):  # the most doubtful first
        if kind in reward_rows:
            shared["reward_rows"] = kind
            break
    return shared


def _settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    # Atari data with no metadata of ours is taken to be the public dataset's.
    if not checkpoint.is_ours and find_game(checkpoint.game or ""):
        return checkpoint.metadata.settings | PUBLIC_MARK
    return checkpoint.metadata.settings


def _without_paths(value: Any) -> Any:
    """Returns a JSON value with each absolute path cut to its last name, and no URL's secrets."""
    if isinstance(value, dict):
        return {name: _without_paths(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_without_paths(part) for part in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~/", "file://")):
        return Path(value).name
    return without_credentials(value)


def _grouped(
    episodes: Iterable[Episode], key: Callable[[Episode], Hashable]
) -> list[list[Episode]]:
    groups: dict[Hashable, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(key(episode), []).append(episode)
    return list(groups.values())


def _filling(episodes: list[Episode], limit: int, stack_size: int) -> Iterator[list[Episode]]:
    """Yields the episodes in groups, each as large as fits a suffix of `limit` rows."""
    start = 0
    rows = 0
    for number, episode in enumerate(episodes):
        if overfills(rows, len(episode), stack_size, limit):
            yield episodes[start:number]
            start = number
            rows = 0
        rows += stack_size - 1 + len(episode)
    yield episodes[start:]


def _named(
    groups: list[list[Episode]], label: Callable[[Episode], str]
) -> Iterator[tuple[str, list[Episode]]]:
    """Yields each group with a folder name of its own, made safe, since files give the labels."""
    taken = {"replay_logs"}
    for group in groups:
        stem = re.sub(r"[^\w-]", "_", label(group[0]))[:100]
        name = stem
        copies = itertools.count(2)
        while name.casefold() in taken:
            name = f"{stem}_{next(copies)}"
        taken.add(name.casefold())
        yield name, group


def _check_options(format: str, **options: int | None) -> None:
    require_one_of("format", format, FORMATS)
    check_options(**options)
    for name, value in options.items():
        formats = _FORMATS_OF_OPTION[name]
        if value is not None and format not in formats:
            raise UsageError(
                f"{name} belongs to the format {' or '.join(formats)}, not to {format}."
            )


def _check_shards(dataset: Selection, games: list[list[Episode]], count: int) -> None:
    for episodes in games:
        game = episodes[0].game or "The selection"
        if count > len(episodes):
            raise UsageError(
                f"{game} has {len(episodes)} episodes, and shards are cut at their ends, so there "
                f"cannot be {count}. Ask for fewer."
            )
        if episodes[0].game is None and not episodes[0].checkpoint.full_action_set:
            warn("The game is not known, so actions keep their numbers, not those of ALE's 18.")
    extras = sorted(dataset.columns.keys() - set(CORE_COLUMNS))
    if extras:
        warn(f"Shards have no place for the columns {', '.join(extras)}, which are left out.")
