"""Turns an episode into captioned pictures, and those into a video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from offline_replay.episodes.episode import Episode
from offline_replay.episodes.selection import Selection
from offline_replay.errors import DatasetError, UsageError
from offline_replay.formats.games import action_names
from offline_replay.resimulation.resimulation import Resimulation
from offline_replay.system.arrays import Array
from offline_replay.system.progress import progress_bar
from offline_replay.system.video import video_writer

_WIDTH = 336  # four times an Atari frame, and room for the longest caption
_CAPTION_HEIGHT = 52
_MARGIN = 10
_SMALLEST_PICTURE = 5
_CHUNK_BYTES = 4 << 20
_SCREENS_AT_A_TIME = 512
_PANEL, _TEXT, _QUIET = (24, 26, 32), (240, 240, 240), (160, 165, 175)
_GAIN, _LOSS, _BAR = (110, 225, 130), (255, 120, 110), (90, 160, 240)


def choose_episode(dataset: Selection, number: int | None = None, best: bool = False) -> int:
    """`number`, or that of the highest known score or return, or else the first complete one."""
    episodes = dataset.episodes
    if best:
        if not episodes.complete.any():
            raise UsageError("No episode is complete, so none has a return. Use --episode.")
        scores = episodes.scores
        return int(np.nanargmax(episodes.returns if np.isnan(scores).all() else scores))
    if number is None:
        number = int(episodes.complete.argmax()) if len(episodes) else 0
    episodes[number]  # says so if there is none
    return number % len(episodes)


def write_episode(
    episode: Episode,
    path: Path,
    fps: float,
    max_steps: int | None = None,
    again: Resimulation | None = None,
) -> int:
    """Returns the number of pictures written. With `again`, they have its screens and score."""
    if again is not None and again.reason:
        raise UsageError(
            f"Only {again.followed:,} steps of {episode!r} could be played again: {again.reason}. "
            "Choose another --episode, or leave out --colour."
        )
    steps = min(len(episode), max_steps or len(episode))
    with video_writer(path, fps) as add, progress_bar("Drawing", steps, "step") as bar:
        for picture in captioned_pictures(episode, steps, again):
            add(picture)
            bar.update()
    return steps


def captioned_pictures(
    episode: Episode, steps: int, again: Resimulation | None = None
) -> Iterator[Array]:
    font = ImageFont.load_default(15)
    rewards = _rewards(episode) if again is None else again.rewards
    frames = _frames(episode, steps) if again is None else _screens(again, steps)
    pairs = zip(frames, captions(episode, again), strict=False)
    for step, (frame, caption) in enumerate(pairs):
        image = Image.fromarray(frame)
        scale = max(1, _WIDTH // image.width)
        image = image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)
        width, top = max(_WIDTH, image.width), image.height
        picture = Image.new("RGB", (width, top + _CAPTION_HEIGHT), _PANEL)
        picture.paste(image, ((width - image.width) // 2, 0))
        draw = ImageDraw.Draw(picture)
        draw.rectangle((0, top, width * (step + 1) // len(episode), top + 2), _BAR)
        count, action, reward, total = caption
        tint = _QUIET if rewards is None else (_QUIET, _GAIN, _LOSS)[int(np.sign(rewards[step]))]
        draw.text((_MARGIN, top + 22), action, _TEXT, font, "ls")
        draw.text((width - _MARGIN, top + 22), reward, tint, font, "rs")
        draw.text((_MARGIN, top + 43), count, _QUIET, font, "ls")
        draw.text((width - _MARGIN, top + 43), total, _QUIET, font, "rs")
        yield np.asarray(picture)


def captions(
    episode: Episode, again: Resimulation | None = None
) -> Iterator[tuple[str, str, str, str]]:
    """For each step: its number, the action taken on seeing its frame, the reward, their sum."""
    checkpoint = episode.checkpoint
    names = action_names(episode.game, checkpoint.full_action_set)
    rewards, total = _rewards(episode), 0.0
    label = "clipped total {:g}" if checkpoint.rewards_clipped else "total {:g}"
    if again is not None:
        rewards, label = again.rewards.astype(float), "score {:,.0f}"
    for step, action in enumerate(episode.actions.reshape(len(episode), -1)):
        if len(action) == 1 and action.dtype.kind in "iu":
            name = names[action[0]] if 0 <= action[0] < len(names) else f"action {action[0]}"
        else:
            name = "action " + " ".join(f"{part:.2g}" for part in action[:4].tolist())
            name += " ..." if len(action) > 4 else ""
        count = f"step {step + 1:,} of {len(episode):,}"
        if rewards is None:
            yield count, name, "", ""
        else:
            total += rewards[step]
            reward = f"{rewards[step]:+.5g}" if rewards[step] else "0"
            yield count, name, f"reward {reward}", label.format(total)


def _rewards(episode: Episode) -> Array | None:
    if "reward" not in episode.checkpoint.schema:
        return None
    return np.asarray(episode.rewards.reshape(len(episode), -1).sum(axis=1, dtype=float))


def _screens(again: Resimulation, steps: int) -> Iterator[Array]:
    for start in range(0, steps, _SCREENS_AT_A_TIME):
        yield from again.screens(start, min(start + _SCREENS_AT_A_TIME, steps))


def _frames(episode: Episode, steps: int) -> Iterator[Array]:
    """As uint8, grey or RGB. Other dtypes are stretched over their range in these steps."""
    first = episode.frames(0, 1)[0]
    shape = first.shape[:2] if first.shape[2:] == (1,) else first.shape
    if len(shape) < 2 or shape[2:] not in ((), (3,)) or min(shape[:2]) < _SMALLEST_PICTURE:
        raise DatasetError(
            episode.checkpoint.files.columns["observation"],
            f"its observations have shape {first.shape}, so they are not grey or RGB pictures",
            "Look at episode.observations from Python instead",
        )
    size = max(1, _CHUNK_BYTES // first.nbytes)

    def chunks() -> Iterator[Array]:
        for start in range(0, steps, size):
            yield episode.frames(start, min(start + size, steps)).reshape(-1, *shape)

    if first.dtype == np.uint8:
        yield from (frame for chunk in chunks() for frame in chunk)
        return
    numbers = (np.nan_to_num(chunk.astype(float), posinf=0, neginf=0) for chunk in chunks())
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in numbers])
    for chunk in chunks():
        stretched = np.interp(chunk, (extremes.min(), extremes.max()), (0, 255))
        yield from np.nan_to_num(stretched).astype(np.uint8)
