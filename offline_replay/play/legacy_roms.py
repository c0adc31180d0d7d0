"""The ROMs of atari-py 0.2.5, on which the DQN Replay Dataset was played."""

import hashlib
import json
from pathlib import Path

from offline_replay.errors import warn
from offline_replay.formats import games
from offline_replay.play.environments import Task
from offline_replay.sampling.dataset import Dataset

LEGACY_ROM_MD5: dict[str, str] = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def warn_of_another_rom(dataset: Dataset, task: Task | None, rom: str | None) -> None:
    """Data with no metadata of ours is taken to be the public dataset's."""
    if not (task and task.is_atari) or all(entry.is_ours for entry in dataset.checkpoints):
        return
    from ale_py import roms

    rom_id = games.rom_id(task.name)
    used = Path(rom or roms.get_rom_path(rom_id)).read_bytes()
    expected = LEGACY_ROM_MD5.get(rom_id)
    if expected not in (None, hashlib.md5(used, usedforsecurity=False).hexdigest()):
        warn(
            f"The DQN Replay Dataset was played on another ROM of {task.name} than this one, so "
            f"scores may not compare. Pass --rom with atari-py 0.2.5's {rom_id}.bin "
            f"(MD5 {expected})."
        )
