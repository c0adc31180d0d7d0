"""Imports an RLDS dataset from a local TensorFlow Datasets folder."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.column_picker import ColumnPicker
from offline_replay.datasets.unplugged.episodes import (
    EpisodesInOrder,
    RewardPlacer,
    check_rewards,
    without_last_row,
)
from offline_replay.errors import (
    DatasetError,
    MissingFileError,
    UsageError,
    explaining,
    require_one_of,
    warn,
)
from offline_replay.storage import migrations
from offline_replay.storage.formats import games
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.metadata import PUBLIC_MARK
from offline_replay.storage.formats.reward_rows import ends_in_garbage
from offline_replay.storage.formats.writing.options import check_options
from offline_replay.storage.formats.writing.publishing import as_path
from offline_replay.system.extras import import_extra, let_tensorflows_memory_grow
from offline_replay.system.progress import progress_bar

SOURCE = "RLDS"
LAST_STEP = ("auto", "drop", "keep")
_FLAGS = ("is_first", "is_last", "is_terminal", "discount")
_ROWS_PER_SUFFIX = 1_000_000
_WHOLE_EPISODE = 1 << 30


def import_rlds(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    splits: Sequence[str] | None = None,
    last_step: str = "auto",
    observation_key: str | None = None,
    action_key: str | None = None,
    game: str | None = None,
    stack_size: int | None = None,
    rows_per_suffix: int | None = None,
    format: str = "dopamine",
    rewards: str = "earned",
) -> driver.ImportReport:
    """Writes an RLDS dataset as replay logs. A `checkpoint_id` becomes the suffix.

    Args:
        source: A local folder that TensorFlow Datasets has prepared.
        splits: Which splits to import. The default is all.
        last_step: "drop" or "keep" each episode's last step, which in RLDS holds only the final
            observation. "auto" keeps it in the rlu_atari datasets, where it is a real step, and
            wherever `episode_return` counts its reward. It refuses a reward there that
            `episode_return` does not settle.
        out_dir: The logs go in its folder replay_logs. A second call reuses finished suffixes.
        observation_key, action_key: The part of a nested observation or action to train on.
        game: The Atari game, where the source does not tell.
        stack_size: The stack that episodes are padded for: by default 4 for grey frames, else 1.
        rows_per_suffix: How many rows a suffix may have: by default 1,000,000. It is refused
            for a dataset with a `checkpoint_id`.
        format: "dopamine", or "packed" for standalone packed files in `out_dir` itself.
        rewards: The rlu_atari datasets have each reward a row early. "earned" puts it on its own
            step, and "published" leaves it. Other datasets keep their rows in either case.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.
    """
    require_one_of("last_step", last_step, LAST_STEP)
    check_options(
        stack_size=stack_size,
        rows_per_suffix=rows_per_suffix,
        game=game,
        observation_key=observation_key,
        action_key=action_key,
    )
    check_rewards(rewards)
    names = _split_names(splits)
    path = _version_folder(source)
    folder = output_folder.logs_folder(out_dir, path, format)
    reader = _Reader(path, last_step, rewards, ColumnPicker(path, observation_key, action_key))
    chosen = reader.choose(names)
    if reader.has_checkpoints and rows_per_suffix is not None:
        cause = "rows_per_suffix has no effect, because each checkpoint_id is one suffix"
        raise DatasetError(path, cause, "Leave it out, and export with it afterwards")
    rows_per_suffix = rows_per_suffix or _ROWS_PER_SUFFIX
    recipe: dict[str, Any] = {
        "dataset": hashlib.sha256((path / "dataset_info.json").read_bytes()).hexdigest()[:16],
        "last_step": last_step,
        "observation_key": observation_key,
        "action_key": action_key,
        "game": game or reader.game,
        "stack_size": stack_size,
        "splits": None,
    }
    if reader.mixes_checkpoints:
        recipe["splits"] = chosen
        groups = [chosen]  # Splits that share checkpoints are imported as one.
    else:
        groups = [[split] for split in chosen]
    if not reader.has_checkpoints:
        recipe["rows_per_suffix"] = rows_per_suffix
    settings = {"name": reader.info.full_name}
    facts: dict[str, Any] = {"game": recipe["game"]}
    if reader.is_dqn_replay:
        recipe["rewards"] = rewards
        settings["reward_rows"] = rewards
        settings.update(PUBLIC_MARK)
        facts["rewards_clipped"] = True
    with driver.open_output(path, folder, format, SOURCE, recipe, chosen) as output:
        if reader.is_dqn_replay:
            remedy = output_folder.USE_ANOTHER_FOLDER
            migrations.refuse_first_rlds_atari_import(folder, output.earlier, remedy)
        migrations.warn_of_missing_digests(folder, output.earlier)
        with output.suffix_set(stack_size, settings=settings, **facts) as suffixes:
            for group in groups:
                _import_splits(reader, group, output, suffixes)
        reader.warn_of_losses()
        return output.report()


def _import_splits(
    reader: "_Reader", splits: list[str], output: driver.Output, suffixes: driver.SuffixSet
) -> None:
    """Hands the driver those episodes of the splits that no earlier call has written."""
    marks = {"split": ",".join(splits), "content": reader.digest(splits)}
    reused = {}
    for suffix, settings in output.earlier.items():
        if settings.get("split") != marks["split"]:
            continue
        if "content" in settings and settings["content"] != marks["content"]:
            cause = f"its suffix {suffix} was imported from other content"
            raise DatasetError(output.folder, cause, output_folder.USE_ANOTHER_FOLDER)
        output.reuse(suffix)
        reused[suffix] = settings

    if not reader.has_checkpoints:
        remaining = reader.episodes(splits[0], driver.next_episode(reused))
        episodes = ((found.position, found.episode) for found in remaining)
        suffixes.add_in_order(episodes, output.recipe["rows_per_suffix"], **marks)
    elif reader.mixes_checkpoints or not reused:
        everything = itertools.chain.from_iterable(reader.episodes(split, 0) for split in splits)
        wanted = (found for found in everything if found.checkpoint not in output.earlier)
        if reader.is_dqn_replay:
            _add_in_order_of_play(wanted, suffixes, output.folder, output.recipe["rewards"], marks)
        else:
            for found in wanted:
                suffixes.add(found.checkpoint, found.episode, **marks)
        suffixes.finish()


def _split_names(splits: object) -> list[str] | None:
    if splits is None:
        return None
    names = [splits]
    if isinstance(splits, Iterable) and not isinstance(splits, str):
        names = list(splits)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"splits must be one or more names, not {splits!r:.80}.")
    return [str(name) for name in names]


class _Found(NamedTuple):
    """An episode, and where it was found."""

    position: int  # in its split
    checkpoint: int
    number: int  # in its checkpoint
    episode: EpisodeRecord


def _add_in_order_of_play(
    found: Iterable[_Found],
    suffixes: driver.SuffixSet,
    folder: Path,
    rewards: str,
    marks: Mapping[str, Any],
) -> None:
    with EpisodesInOrder(folder, rewards) as episodes:
        for _, checkpoint, number, episode in found:
            episodes.add(checkpoint, number, episode.columns, episode.terminated)
        with progress_bar("Writing", len(episodes), "episode") as bar:
            for checkpoint, its_episodes in itertools.groupby(episodes, key=lambda pair: pair[0]):
                for _, episode in its_episodes:
                    suffixes.add(checkpoint, episode, **marks)
                    bar.update()
                suffixes.finish()


class _Reader:
    """Yields the episodes of a prepared dataset, through TensorFlow Datasets."""

    def __init__(
        self, path: Path, last_step: str, rewards: str, pick_columns: ColumnPicker
    ) -> None:
        self._path = path
        self._last_step = last_step
        self._place = RewardPlacer(rewards, path)
        self._pick_columns = pick_columns
        self._empty_episodes = 0
        let_tensorflows_memory_grow()
        self._tfds = import_extra("tensorflow_datasets", "rlds")
        with self._explaining_failure(), _without_the_public_bucket():
            self._builder = self._tfds.builder_from_directory(str(path))
        self.info = self._builder.info
        if "steps" not in self.info.features:
            raise DatasetError(path, "its examples have no steps", "Name an RLDS dataset")
        self.has_checkpoints = "checkpoint_id" in self.info.features
        one_a_split = all(re.fullmatch(r"checkpoint_\d+", split) for split in self.info.splits)
        self.mixes_checkpoints = self.has_checkpoints and not one_a_split
        self.is_dqn_replay: bool = self.info.name.startswith("rlu_atari")
        self.game = None
        if self.is_dqn_replay:
            config_name = self.info.config_name or ""  # as in "Pong_run_1"
            self.game = games.find_game(config_name.partition("_run_")[0])

    def choose(self, splits: Sequence[str] | None) -> list[str]:
        """Returns the splits to read, each once. Refuses one that is unknown or incomplete."""
        known = sorted(self.info.splits)
        chosen = splits or known
        for split in chosen:
            if split not in known:
                raise DatasetError(self._path, f"it has no split {split!r}", f"It has {known}")
            # This also keeps a path in dataset_info.json from leading off this machine.
            for file in self.info.splits[split].filepaths:
                if "://" in str(file) or not os.path.isfile(file):
                    remedy = f"Copy it again, or leave split {split} out"
                    raise MissingFileError(file, "this part of the dataset is missing", remedy)
        return list(dict.fromkeys(chosen))

    def digest(self, splits: Sequence[str]) -> str:
        files = (file for split in splits for file in self.info.splits[split].filepaths)
        return driver.digest_of(map(Path, files))

    def episodes(self, split: str, start: int) -> Iterator[_Found]:
        """Yields a split's episodes from position `start` on, in the order of the files."""
        total = self.info.splits[split].num_examples
        with progress_bar(f"Importing {split}", total - start, "episode") as bar:
            for position, example in enumerate(self._examples(split, start, total), start):
                episode = self._episode(example)
                if episode is not None:
                    checkpoint = int(example.get("checkpoint_id", 0))
                    number = int(example.get("episode_id", position))
                    yield _Found(position, checkpoint, number, episode)
                bar.update()

    def warn_of_losses(self) -> None:
        if self.is_dqn_replay and not self.has_checkpoints:
            warn(
                f"{self._path}: this version has no checkpoint_id, so its episodes stay shuffled "
                "and cut starts are not marked."
            )
        if self._empty_episodes:
            warn(
                f"{self._path}: {self._empty_episodes:,} episodes have no action, and are left out."
            )

    def _examples(self, split: str, start: int, total: int) -> Iterator[dict[str, Any]]:
        def with_steps_as_arrays(episode: dict[str, Any]) -> dict[str, Any]:
            steps = episode["steps"]
            if hasattr(steps, "batch"):
                steps = steps.batch(_WHOLE_EPISODE).get_single_element()
            kept = ["checkpoint_id", "episode_return"]
            if self.is_dqn_replay:
                kept.append("episode_id")
            return {"steps": steps} | {name: episode[name] for name in kept if name in episode}

        if start >= total:
            return
        in_order = self._tfds.ReadConfig(
            interleave_cycle_length=1,
            try_autocache=False,
            skip_prefetch=True,
            num_parallel_calls_for_decode=1,
        )
        with self._explaining_failure():
            dataset = self._builder.as_dataset(
                split=f"{split}[{start}:]", shuffle_files=False, read_config=in_order
            )
            yield from self._tfds.as_numpy(dataset.map(with_steps_as_arrays))

    def _episode(self, example: dict[str, Any]) -> EpisodeRecord | None:
        steps = example["steps"]
        if "is_last" not in steps:
            raise DatasetError(self._path, "its steps have no is_last", "Name an RLDS dataset")
        fields = {name: value for name, value in steps.items() if name not in _FLAGS}
        columns = self._pick_columns(fields, len(steps["is_last"]))
        ends = bool(steps["is_last"][-1])
        terminated = bool(steps.get("is_terminal", [False])[-1])
        if self.is_dqn_replay:
            is_first = not example.get("checkpoint_id")
            if is_first and ends_in_garbage(columns["action"], columns["reward"]):
                columns = without_last_row(columns)
                ends = False
                terminated = False
            if len(columns["reward"]):
                columns["reward"] = self._place(columns["reward"], terminated)
        if (ends or terminated) and not self._keeps_last(columns["reward"], example):
            columns = {name: values[:-1] for name, values in columns.items()}
        episode = EpisodeRecord(
            columns,
            terminated=terminated,
            has_start=bool(steps.get("is_first", [True])[0]),
            # The DQN logs store time-outs as terminals, so any other end is a checkpoint's edge.
            has_end=terminated or (ends and not self.is_dqn_replay),
        )
        if len(episode) == 0:
            self._empty_episodes += 1
            return None
        return episode

    def _keeps_last(self, rewards: Any, example: dict[str, Any]) -> bool:
        """Whether an episode's last row is a real step. Raises a DatasetError if nothing tells."""
        if self._last_step != "auto":
            return self._last_step == "keep"
        # In the DQN logs the last row is the step that ended the episode, whatever RLDS says.
        if self.is_dqn_replay:
            return True
        last = np.nan_to_num(rewards[-1])
        if not np.any(last):
            return False
        if "episode_return" in example:
            unexplained = example["episode_return"] - rewards[:-1].sum(dtype=np.float64)
            tolerance = 1e-2 * np.abs(last)
            if np.all(np.abs(unexplained - last) <= tolerance):
                return True
            if np.all(np.abs(unexplained) <= tolerance):
                return False
        raise DatasetError(
            self._path,
            "an episode has a reward in its last step, which RLDS says to ignore, and no "
            "episode_return tells whether it was earned",
            "Pass --last_step=keep if it is real, or --last_step=drop if it is not",
        )

    def _explaining_failure(self) -> contextlib.AbstractContextManager[None]:
        remedy = "Copy the folder again, or prepare the dataset anew as TFRecord files"
        return explaining(self._path, "TensorFlow Datasets cannot read it", remedy)


@contextlib.contextmanager
def _without_the_public_bucket() -> Iterator[None]:
    """Some releases of TFDS look a dataset up in their bucket, unless this flag is set."""
    flags = vars(import_extra("tensorflow_datasets.core.utils.gcs_utils", "rlds"))
    before = flags.get("_is_gcs_disabled")
    flags["_is_gcs_disabled"] = True
    try:
        yield
    finally:
        flags["_is_gcs_disabled"] = before


def _version_folder(source: str | os.PathLike[str]) -> Path:
    """The one folder with a dataset_info.json, at or under `source`."""
    if "://" in str(source):
        raise UsageError(f"{source} is a URL. Copy it to a local folder first.")
    path = as_path("source", source).absolute()
    for depth in range(4):  # the root, a dataset, a config, a version
        found = sorted(file.parent for file in path.glob("*/" * depth + "dataset_info.json"))
        if len(found) == 1:
            return found[0]
        if found:
            cause = f"it holds {len(found)} datasets, configs or versions"
            raise DatasetError(path, cause, f"Name one, such as {found[0]}")
    remedy = "Name a folder that TensorFlow Datasets has prepared"
    raise MissingFileError(path, "it holds no dataset_info.json", remedy)
