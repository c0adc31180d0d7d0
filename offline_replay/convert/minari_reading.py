"""Imports a local Minari dataset."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offline_replay.convert import imports
from offline_replay.convert.foreign_episodes import ColumnPicker, SuffixSet
from offline_replay.errors import MissingFileError, explaining, require_positive
from offline_replay.formats import games
from offline_replay.formats.episode_record import EpisodeRecord
from offline_replay.formats.metadata import parse_metadata
from offline_replay.system.extras import import_extra
from offline_replay.system.progress import progress_bar

SOURCE = "Minari"
OUR_KEY = "offline_replay"  # In a dataset that we exported, this holds our metadata.


def import_minari(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    observation_key: str | None = None,
    action_key: str | None = None,
    game: str | None = None,
    stack_size: int | None = None,
    rows_per_suffix: int = 1_000_000,
) -> imports.ImportReport:
    """Writes a Minari dataset as replay logs. Each episode's final observation is dropped.

    Args:
        source: The dataset's folder, or its local id.
        out_dir: The logs go in its folder replay_logs. A second call reuses finished suffixes.
        observation_key, action_key: The part of a nested observation or action to train on.
        game: The Atari game, where the source does not tell.
        stack_size: The stack that episodes are padded for: by default 4 for grey frames, else 1.
        rows_per_suffix: How many rows a suffix may have.
    """
    require_positive(rows_per_suffix=rows_per_suffix)
    minari = import_extra("minari", "minari")
    path = _data_folder(source)
    folder = imports.logs_folder(out_dir, path)
    text = (path / "metadata.json").read_bytes()
    with _explaining_failure(path):
        metadata = json.loads(text)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would then build the environment, which runs whatever code the file names.
            raise ValueError("its metadata.json does not give the observation and action spaces")
        dataset = minari.MinariDataset(path)
        facts = _facts(dataset, metadata, path)
    facts["game"] = game or facts.get("game")
    recipe = {
        "dataset": hashlib.sha256(text).hexdigest()[:16],
        "observation_key": observation_key,
        "action_key": action_key,
        "game": facts["game"],
        "stack_size": stack_size,
        "rows_per_suffix": rows_per_suffix,
    }
    settings = {"source": SOURCE, "name": metadata["dataset_id"], "recipe": recipe}
    pick_columns = ColumnPicker(path, observation_key, action_key)
    with (
        imports.earlier_work(folder, SOURCE, recipe) as earlier,
        SuffixSet(path, folder, stack_size, settings=settings, **facts) as suffixes,
    ):
        start = max((kept["next_episode"] for kept in earlier.values()), default=0)
        episodes = _episodes(dataset, start, pick_columns, exported_by_us=OUR_KEY in metadata)
        suffixes.add_in_order(episodes, max(earlier, default=-1) + 1, rows_per_suffix)
        return imports.report(path, folder, earlier | suffixes.finished, earlier)


def _episodes(
    dataset: Any, start: int, pick_columns: ColumnPicker, exported_by_us: bool
) -> Iterator[tuple[int, EpisodeRecord]]:
    with progress_bar("Importing", dataset.total_episodes - start, "episode") as bar:
        for number in range(start, dataset.total_episodes):
            with _explaining_failure(pick_columns.path):
                episode = dataset[number]
                (marks,) = dataset.storage.get_episode_metadata([number])
            fields = {
                "observation": episode.observations,
                "action": episode.actions,
                "reward": episode.rewards,
                # Entry t of an info came with observation t.
                "extra" if exported_by_us else "info": episode.infos or {},
            }
            terminated = bool(episode.terminations[-1])
            ended = terminated or bool(episode.truncations[-1])
            columns = pick_columns(fields, len(episode.rewards))
            edges = bool(marks.get("has_start", True)), bool(marks.get("has_end", ended))
            yield number, EpisodeRecord(columns, terminated, *edges)
            bar.update()


def _facts(dataset: Any, metadata: dict[str, Any], path: Path) -> dict[str, Any]:
    """The writer's arguments that the dataset can tell."""
    if OUR_KEY in metadata:
        ours = parse_metadata(json.dumps(metadata[OUR_KEY]).encode(), path / "metadata.json")
        names = ("game", "environment", "num_actions", "full_action_set", "rewards_clipped")
        return {name: getattr(ours, name) for name in names}
    space = dataset.action_space
    counts_from_zero = type(space).__name__ == "Discrete" and space.start == 0
    facts: dict[str, Any] = {"num_actions": int(space.n) if counts_from_zero else None}
    if spec := dataset.env_spec:
        is_atari = "ale_py" in str(spec.entry_point)
        name = re.sub(r"NoFrameskip|Deterministic|-ram", "", spec.name)
        if is_atari and (game := games.find_game(name)):
            return facts | {"game": game, "full_action_set": facts["num_actions"] == 18}
        facts["environment"] = spec.id
    return facts


def _data_folder(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    inside = list(path.glob("*/data"))
    for folder in (
        path / "data",
        path,
        root / path / "data",
        *(inside if len(inside) == 1 else ()),
    ):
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
