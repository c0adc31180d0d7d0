"""The ROMs of atari-py 0.2.5, on which the DQN Replay Dataset was played."""

import hashlib
import json
from pathlib import Path

from offline_replay.episodes.checkpoint import Checkpoint
from offline_replay.errors import warn
from offline_replay.formats import games
from offline_replay.play.environments import Task
from offline_replay.sampling.dataset import Dataset

LEGACY_ROM_MD5: dict[str, str] = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def warn_of_another_rom(dataset: Dataset, task: Task | None, rom: str | None) -> None:
    if not (task and task.is_atari):
        return
    of_this_game = (entry for entry in dataset.checkpoints if entry.game in (None, "", task.name))
    if any(map(is_public, of_this_game)) and (wanted := missing_legacy_rom(task.name, rom)):
        warn(
            f"The DQN Replay Dataset was played on another ROM of {task.name} than this one, so "
            f"scores may not compare. Pass --rom with {wanted}."
        )


def missing_legacy_rom(game: str, rom: str | None) -> str | None:
    """Names the dataset's ROM of a game, unless that is `rom` or, with None, ALE's."""
    from ale_py import roms

    rom_id = games.rom_id(game)
    used = Path(rom or roms.get_rom_path(rom_id)).read_bytes()
    expected = LEGACY_ROM_MD5.get(rom_id)
    if expected in (None, hashlib.md5(used, usedforsecurity=False).hexdigest()):
        return None
    return f"atari-py 0.2.5's {rom_id}.bin (MD5 {expected})"


def is_public(checkpoint: Checkpoint) -> bool:
    """Data with no metadata of ours is taken to be the public dataset's. Imports say so."""
    settings = checkpoint.metadata.settings
    return (
        not checkpoint.is_ours
        or settings.get("played_on") == "atari-py 0.2.5"
        or (settings.get("source") == "RLDS" and str(settings.get("name")).startswith("rlu_atari"))
    )
