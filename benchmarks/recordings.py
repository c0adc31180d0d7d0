"""Real emulator play for the benchmarks, recorded once."""

from __future__ import annotations

import shutil
from pathlib import Path

from benchmarks.workbench import in_new_process
from offline_replay import Dataset, open_dataset


def recorded(work_dir: Path, game: str, steps: int) -> Dataset:
    """Breakout is played by our script, and every other game at random."""
    folder = work_dir / "recorded" / str(steps) / game
    if not folder.exists():
        in_new_process(_record, folder, game, steps)
    return open_dataset(folder)


def saved_by_dopamine(work_dir: Path, game: str, steps: int) -> Path:
    """The same play as suffix 0 of a checkpoint that stock Dopamine wrote and gzipped."""
    from offline_replay.adapters.dopamine.base import OutOfGraphReplayBuffer

    folder = work_dir / "saved" / str(steps) / game
    if not folder.exists():
        episodes = recorded(work_dir, game, steps).episodes
        buffer = OutOfGraphReplayBuffer((84, 84), 4, steps + 3 * len(episodes) + 1, 32)
        for episode in episodes:
            for step, row in enumerate(
                zip(episode.observations, episode.actions, episode.rewards, strict=True)
            ):
                buffer.add(*row, episode.terminated and step == len(episode) - 1)
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        buffer.save(str(partial), 0)
        partial.rename(folder)
    return folder


def _record(folder: Path, game: str, steps: int) -> None:
    from offline_replay.training.recording import record

    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    record(partial, game, policy="scripted" if game == "Breakout" else "random", steps=steps)
    partial.rename(folder)
