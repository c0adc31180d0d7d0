"""`resimulate`: which emulator to play a logged episode in, from which start, and how it went."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.episodes.episode import Episode
from offline_replay.errors import DatasetError, MissingFileError, UsageError
from offline_replay.formats import games
from offline_replay.play.atari import AtariGame, Preprocessing
from offline_replay.play.legacy_roms import is_public, missing_legacy_rom
from offline_replay.resimulation.resimulation import Resimulation
from offline_replay.resimulation.search import Log, Search, best_search
from offline_replay.system.progress import progress_bar

_FRAME_SHAPES = ((84, 84), (84, 84, 1))


@dataclasses.dataclass
class _Console:
    """An emulator, which takes long to load, and the episode that it followed last."""

    game: AtariGame
    last: Episode | None = None
    ends: Sequence[Any] = ()  # the states that it may have ended in


def resimulate(
    episode: Episode, rom: str | os.PathLike[str] | None = None, *, show_progress: bool = True
) -> Resimulation:
    """Plays a logged Atari episode again, for its game score, lives, RAM and colour screens.

    An episode that cannot be followed is no error: the result says how far it got, and why.

    Args:
        episode: One of a dataset's `episodes`.
        rom: A ROM file to play in place of ALE's, or a folder of them, named as in ms_pacman.bin.
        show_progress: Shows a progress bar.

    Example:
        again = resimulate(open_dataset("data/Breakout/1").episodes[0])
        print(again.score, again.lives[-1], again.ram.shape)
    """
    if not isinstance(episode, Episode):
        raise UsageError(f"resimulate takes one of a dataset's episodes, not {episode!r:.80}.")
    path = rom_file(rom, episode.game)
    if reason := _why_not(episode, path):
        return Resimulation(episode, reason)
    console, earlier = _console_for(episode, path), episode.earlier()
    if len(earlier):
        is_next = earlier[-1] == console.last
    else:
        place = episode.checkpoint.folder, episode.suffix - 1
        is_next = (
            console.last is not None
            and (console.last.checkpoint.folder, console.last.suffix) == place
        )
    again = _follow(episode, path, console.ends if is_next else (), show_progress)
    if not again.reason or is_next or console.game.starts.count == 1 or _other_rom(episode, path):
        return again
    # What outlived the reset may be unlike any of our starts. Go back to an episode that needs
    # none before it, and carry on from there.
    for number in reversed(range(len(earlier))):
        if _why_not(earlier[number], path):
            break
        if not _follow(earlier[number], path, (), show_progress).reason:
            for later in earlier[number + 1 :]:
                _follow(later, path, console.ends, show_progress)
            carried = _follow(episode, path, console.ends, show_progress)
            return max(again, carried, key=lambda result: result.followed)
    console.last, console.ends = episode, ()
    return again


def follow_alone(episode: Episode, rom: str | None) -> Resimulation:
    """The same, but it never goes back to the episodes before, so it takes little time."""
    path = rom_file(rom, episode.game)
    reason = _why_not(episode, path)
    return Resimulation(episode, reason) if reason else _follow(episode, path, (), True)


def rom_file(rom: str | os.PathLike[str] | None, game: str | None) -> str | None:
    """None stands for ALE's, which is also played where a folder has no ROM of this game."""
    if rom is None:
        return None
    if not isinstance(rom, str | os.PathLike):
        raise UsageError(f"rom must be the path of a file or a folder, not {rom!r:.80}.")
    path = Path(rom).expanduser().absolute()
    if path.is_file():
        return str(path)
    found = {games.find_game(file.stem): str(file) for file in sorted(path.glob("*.[bB][iI][nN]"))}
    found.pop(None, None)
    if not found:
        cause = "it is neither a ROM file nor a folder of them"
        raise MissingFileError(path, cause, "Name the files after their games, as in ms_pacman.bin")
    return found.get(games.find_game(game or ""))


def _why_not(episode: Episode, rom: str | None) -> str | None:
    schema = episode.checkpoint.schema
    if "observation" not in schema:
        raise episode.checkpoint.files.missing("observation")
    shape, dtype = schema["observation"]
    if episode.game and not games.find_game(episode.game):
        return f"it is not Atari play, but {episode.game}"
    if shape not in _FRAME_SHAPES or dtype != np.uint8 or schema["action"][0] not in ((), (1,)):
        return "it is not Atari play with Dopamine's 84 x 84 grey frames and one action a step"
    if not episode.game:
        return "its Atari game is not known, so put the data in a folder named after the game"
    if not episode.has_start:
        return "its start is cut off"
    try:
        count = len(_console_for(episode, rom).game.actions)
    except DatasetError as error:
        return f"the ROM does not fit: {error.path}: {error.cause}"
    is_playable = schema["action"][1].kind in "iu" and np.isin(episode.actions, range(count)).all()
    return None if is_playable else f"it has actions that {episode.game} does not have"


def _console_for(episode: Episode, rom: str | None) -> _Console:
    changed = rom and Path(rom).stat().st_mtime_ns
    full = episode.checkpoint.full_action_set
    return _load(episode.game, full, rom, changed, threading.get_ident())


@functools.lru_cache(maxsize=8)
def _load(game: str, full_action_set: bool, rom: str | None, *_: object) -> _Console:
    return _Console(AtariGame(game, full_action_set, rom, Preprocessing(sticky_actions=False)))


def _follow(episode: Episode, rom: str | None, first: Sequence[Any], show: bool) -> Resimulation:
    """Tries the states in `first` as starts, and then the game's own series."""
    console = _console_for(episode, rom)
    with progress_bar("Following", len(episode), "step", show) as bar:
        log = Log(episode, lambda step: bar.update(max(0, step - bar.n)))
        search = best_search(console.game, log, console.game.starts.distinct_states(first))
    history, outcomes = search.history(), list(search.last_outcomes())
    reason, reward, ends_game = None, np.nan, any(is_over for _, is_over, _ in outcomes)
    if search.is_done:
        # The last step has no next frame. The log's rewards help only if they held until here.
        outcomes = [o for o in outcomes if o[1] == episode.terminated] or outcomes
        if "reward" in episode.checkpoint.schema:
            *signs, last = np.sign(episode.rewards.reshape(-1))
            if np.array_equal(signs, np.sign([moment.reward for moment in history[1:]])):
                outcomes = [o for o in outcomes if np.sign(o[0]) == last] or outcomes
        reward, ends_game, _ = outcomes[0]
        if any(other != reward for other, _, _ in outcomes):
            reason = "nothing tells which of several rewards its last step earned"
            reward, ends_game = history.pop().reward, False
    else:
        reason = _why_stopped(search, ends_game)
        if wanted := _other_rom(episode, rom):
            reason = f"the ROM does not fit: the public dataset was played on {wanted}"
    console.last = episode
    console.ends = [snapshot.state for _, _, snapshot in outcomes] if search.is_done else ()
    return Resimulation(
        episode,
        reason,
        history,
        reward,
        ends_game,
        search.start,
        lambda: _console_for(episode, rom).game,
    )


def _other_rom(episode: Episode, rom: str | None) -> str | None:
    return missing_legacy_rom(str(episode.game), rom) if is_public(episode.checkpoint) else None


def _why_stopped(search: Search, ends_game: bool) -> str:
    if not search.reached:
        return "its first frame is unlike any start, so the ROM or the preprocessing does not fit"
    if ends_game:
        return "the game is over before the episode is"
    if search.is_exhausted:
        return "no way that its actions could have stuck gives the next frame"
    return "the search for the next frame ran out of budget"
