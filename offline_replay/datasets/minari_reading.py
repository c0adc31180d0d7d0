"""Imports a local Minari dataset."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.column_picker import ColumnPicker
from offline_replay.datasets.minari_atari import Emulator, preprocessed
from offline_replay.envs import played
from offline_replay.errors import DatasetError, MissingFileError, explaining, require_flags, warn
from offline_replay.replay.old_formats import is_early_export
from offline_replay.storage import migrations
from offline_replay.storage.formats import games
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.metadata import parse_metadata
from offline_replay.storage.formats.reward_rows import EARNED
from offline_replay.storage.formats.writing.options import check_options, given
from offline_replay.storage.formats.writing.publishing import as_path
from offline_replay.system.extras import import_extra
from offline_replay.system.progress import progress_bar

SOURCE = "Minari"
OUR_KEY = "offline_replay"  # In a dataset that we exported, this holds our metadata.
# What an import keeps of Minari's metadata, as settings["minari"], for an export to give back.
CREDITS = ("author", "author_email", "algorithm_name", "code_permalink", "requirements")
REFERENCE_SCORES = ("ref_min_score", "ref_max_score")
_OF_THE_TASK = ("env_spec", "observation_space", "action_space")
_LONGEST_KEPT = 1 << 16  # A picture's space spells out the bounds of every pixel.


def import_minari(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    observation_key: str | None = None,
    action_key: str | None = None,
    game: str | None = None,
    stack_size: int | None = None,
    rows_per_suffix: int = 1_000_000,
    preprocess: bool = False,
    clip_rewards: bool | None = None,
    format: str = "dopamine",
) -> driver.ImportReport:
    """Writes a Minari dataset as replay logs. Each episode's final observation is dropped.

    Args:
        source: The dataset's folder, or its local id.
        out_dir: The logs go in its folder replay_logs. A second call reuses finished suffixes.
        observation_key, action_key: The part of a nested observation or action to train on.
        game: The Atari game, where the source does not tell.
        stack_size: The stack that episodes are padded for: by default 4 for grey frames, else 1.
        rows_per_suffix: How many rows a suffix may have.
        preprocess: Makes raw Atari screens grey and 84 x 84, as Dopamine's agents see them.
        clip_rewards: Clips rewards to [-1, 1]. The default is to do so only with `preprocess`.
        format: "dopamine" for replay logs, or "packed" for packed files in `out_dir` itself.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.
    """
    options = {
        "observation_key": observation_key,
        "action_key": action_key,
        "game": game,
        "stack_size": stack_size,
        "rows_per_suffix": given("rows_per_suffix", rows_per_suffix),
    }
    check_options(**options)
    require_flags(preprocess=preprocess, clip_rewards=clip_rewards)
    if clip_rewards is None:
        clip_rewards = preprocess
    clip_rewards = bool(clip_rewards)
    minari = import_extra("minari", "minari")
    path = _data_folder(source)
    folder = output_folder.logs_folder(out_dir, path, format)
    text = (path / "metadata.json").read_bytes()
    with _explaining_failure(path):
        metadata = json.loads(text)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would then build the environment, which runs whatever code the file names.
            raise ValueError("its metadata.json does not give the observation and action spaces")
        dataset = minari.MinariDataset(path)
        facts, settings = _facts(dataset, metadata, path)
    facts["game"] = game or facts.get("game")
    if clip_rewards or preprocess:
        facts["rewards_clipped"] = clip_rewards or facts.get("rewards_clipped")
    if preprocess:
        _require_screens(dataset, path, settings)
    elif facts["game"] and played.is_whole_screen(dataset.observation_space.shape):
        warn(f"{path} holds raw Atari screens. For Dopamine's, import with --preprocess.")
    for name, value in options.items():
        if not isinstance(value, str | None):
            options[name] = int(value)  # JSON has no place for NumPy's integers.
    recipe = {
        "dataset": hashlib.sha256(text).hexdigest()[:16],
        "content": driver.digest_of(_files_of(path)),
        **options,
        "game": facts["game"],
        "preprocess": bool(preprocess),
        "clip_rewards": clip_rewards,
    }
    settings["name"] = metadata["dataset_id"]
    pick_columns = ColumnPicker(path, observation_key, action_key)
    with driver.open_output(path, folder, format, SOURCE, recipe) as output:
        _reuse_earlier_suffixes(output)
        start = driver.next_episode(output.earlier)
        episodes = _episodes(dataset, start, pick_columns, OUR_KEY in metadata, recipe)
        with output.suffix_set(stack_size, settings=settings, **facts) as suffixes:
            suffixes.add_in_order(episodes, rows_per_suffix)
        return output.report()


def _reuse_earlier_suffixes(output: driver.Output) -> None:
    for suffix in range(len(output.earlier)):
        if suffix not in output.earlier:
            cause = f"its suffix {suffix} is gone, and an import goes on only after its last"
            raise DatasetError(output.folder, cause, output_folder.USE_ANOTHER_FOLDER)
        output.reuse(suffix)
    recipes = {suffix: settings["recipe"] for suffix, settings in output.earlier.items()}
    migrations.warn_of_missing_digests(output.folder, recipes)


def _require_screens(dataset: Any, path: Path, settings: dict[str, Any]) -> None:
    """Refuses all but raw screens, and notes in `settings` how they differ from Dopamine's."""
    space = dataset.observation_space
    if not played.is_whole_screen(space.shape) or space.dtype != np.uint8:
        cause = f"its observations are {space!s:.120}, and not raw Atari screens"
        raise DatasetError(path, cause, "Import it without preprocess")
    emulator = dataclasses.replace(Emulator.of_settings(settings), pooled=False)
    settings["emulator"] = dataclasses.asdict(emulator)
    differences = ["a frame is not pooled with the one before it, which was not recorded"]
    if not isinstance(emulator.frame_skip, int):  # Evaluation follows a fixed one.
        differences.append(f"the frame skip was drawn from {emulator.frame_skip}")
    warn(f"{path} differs from Dopamine's default Atari environment: {'; '.join(differences)}.")


def _files_of(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in files if not path.name.startswith("."))


def _episodes(
    dataset: Any,
    start: int,
    pick_columns: ColumnPicker,
    exported_by_us: bool,
    recipe: dict[str, Any],
) -> Iterator[tuple[int, EpisodeRecord]]:
    """Yields the episodes from number `start` on, each with its number."""
    infos_name = "info"
    if exported_by_us:
        infos_name = "extra"  # Its parts get their own names back.
    with progress_bar("Importing", dataset.total_episodes - start, "episode") as bar:
        for number in range(start, dataset.total_episodes):
            with _explaining_failure(pick_columns.path):
                episode = dataset[number]
                (marks,) = dataset.storage.get_episode_metadata([number])
                terminated = bool(episode.terminations[-1])
                ended = terminated or bool(episode.truncations[-1])
            fields = {
                "observation": episode.observations,
                "action": episode.actions,
                "reward": episode.rewards,
                # Entry t of an info came with observation t.
                infos_name: episode.infos or {},
            }
            columns = pick_columns(fields, len(episode.rewards))
            if recipe["preprocess"]:
                columns["observation"] = preprocessed(columns["observation"])
            if recipe["clip_rewards"]:
                columns["reward"] = np.clip(columns["reward"].astype(np.float64), -1, 1)
            has_start = bool(marks.get("has_start", True))
            has_end = bool(marks.get("has_end", ended))
            yield number, EpisodeRecord(columns, terminated, has_start, has_end)
            bar.update()


def _facts(
    dataset: Any, metadata: dict[str, Any], path: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The writer's arguments and the settings that the dataset can tell."""
    if OUR_KEY in metadata:
        ours = parse_metadata(json.dumps(metadata[OUR_KEY]).encode(), path / "metadata.json")
        names = ("game", "environment", "num_actions", "full_action_set", "rewards_clipped")
        settings = dict(ours.settings)
        if "played_on" in settings and not is_early_export(settings):
            # Without this, rewards whose source is Minari would be taken for a row early.
            settings.setdefault("reward_rows", EARNED)
        if "source" in settings:
            settings.setdefault("origin", settings["source"])  # It carries the credit.
        return {name: getattr(ours, name) for name in names}, settings
    kept = {
        name: metadata[name]
        for name in (*CREDITS, *REFERENCE_SCORES, *_OF_THE_TASK)
        if name in metadata and len(str(metadata[name])) <= _LONGEST_KEPT
    }
    space = dataset.action_space
    facts: dict[str, Any] = {"num_actions": None}
    if type(space).__name__ == "Discrete" and space.start == 0:
        facts["num_actions"] = int(space.n)
    settings = {"minari": kept}
    spec = dataset.env_spec
    if not spec:
        return facts, settings
    game = None
    if "ale_py" in str(spec.entry_point):
        game = games.find_game(re.sub(r"NoFrameskip|Deterministic|-ram", "", spec.name))
    if game:
        facts["game"] = game
        facts["full_action_set"] = facts["num_actions"] == 18
        settings["emulator"] = dataclasses.asdict(Emulator.of_spec(spec))
    else:
        facts["environment"] = spec.id
    return facts, settings


def _data_folder(source: str | os.PathLike[str]) -> Path:
    """Returns the folder with the metadata.json of the dataset that a path or an id names."""
    path = as_path("source", source)
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    candidates = [path / "data", path, root / path / "data"]
    inside = list(path.glob("*/data"))
    if len(inside) == 1:
        candidates += inside
    for folder in candidates:
        if (folder / "metadata.json").is_file():
            return folder.absolute()
    raise MissingFileError(
        source,
        f"it is neither a Minari dataset's folder nor the id of one in {root}",
        "Name the folder that holds data/metadata.json, or fetch it with `minari download`",
    )


def _explaining_failure(path: Path) -> contextlib.AbstractContextManager[None]:
    # Minari checks its files with assert, and h5py raises errors of many kinds.
    return explaining(path, "it cannot be read as a Minari dataset", "Copy or download it again")
