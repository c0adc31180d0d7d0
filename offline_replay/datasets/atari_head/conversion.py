"""Yields the steps of one trial, which make one suffix."""

import contextlib
import dataclasses
import hashlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offline_replay.datasets.atari_head import frames, limits
from offline_replay.datasets.atari_head.archive import Archive, Trial
from offline_replay.datasets.atari_head.frames import ImageSpool
from offline_replay.datasets.atari_head.labels import FRAME_ID, Labels
from offline_replay.datasets.atari_head.steps import PlannedEpisode, plan_episodes, projection
from offline_replay.datasets.suffix_writing import Edge, Imported, ImportedStep
from offline_replay.errors import DatasetError

SOURCE = "Atari-HEAD (Zhang et al. 2019, CC BY 4.0)"

FrameProcessor = Callable[[frames.Frame, frames.Frame], ArrayLike]
RewardProcessor = Callable[[float], float]


def clipped(reward: float) -> float:
    """Returns the reward, clipped to [-1, 1]."""
    return max(-1.0, min(1.0, reward))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `import_atari_head` that decide what is written."""

    game: str
    frame_skip: int
    all_phases: bool
    bridge_gaps: bool
    stack_size: int
    frame_processor: FrameProcessor
    reward_processor: RewardProcessor

    @property
    def rewards_clipped(self) -> bool | None:
        """None if the user's own processor makes the rewards."""
        if self.reward_processor is clipped:
            return True
        if self.reward_processor is float:
            return False
        return None

    def describe(self) -> dict[str, Any]:
        """Returns the recipe as JSON, with a digest of each processor's output on fixed input."""
        noise = hashlib.shake_128(b"frames").digest(2 * 210 * 160 * 3)
        frame, previous = np.frombuffer(noise, np.uint8).reshape(2, 210, 160, 3).copy()
        rewards = [self.reward_processor(r) for r in (-1e4, -10.0, -1.0, 0.0, 1.0, 10.0, 1e4)]
        return {
            **vars(self),
            "frame_processor": digest(np.asarray(self.frame_processor(frame, previous))),
            "reward_processor": digest(np.asarray(rewards, np.float32)),
        }


def digest(array: np.ndarray[Any, Any]) -> str:
    return hashlib.sha256(f"{array.shape}{array.dtype}".encode() + array.tobytes()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class TrialReader:
    """Reads the trials of an archive. Several threads may read a trial each."""

    archive: Archive
    recipe: Recipe
    spool_folder: Path
    stop: threading.Event
    on_frame: Callable[[], object]

    def identify(self, trial: Trial, labels: Labels) -> str:
        """Returns a digest that changes when the labels' meaning or any image does."""
        return _digest_of_labels(labels) + self.archive.digest_of(trial)

    def is_source_of(self, trial: Trial, labels: Labels, settings: dict[str, Any]) -> bool:
        """Whether the suffix with these settings was made from this version of the trial."""
        if "content" in settings:
            return bool(settings["content"] == self.identify(trial, labels))
        return _matches_first_release_digest(settings, labels, self.archive.size_of(trial))

    @contextlib.contextmanager
    def reading(
        self, trial: Trial, labels: Labels
    ) -> Iterator[tuple[dict[str, Any], Iterator[Imported]]]:
        """Gives a trial's settings and its steps. Raises a DatasetError if it is damaged."""
        with tempfile.TemporaryFile(dir=self.spool_folder) as file:
            yield self._read(trial, labels, ImageSpool(file))

    def _read(
        self, trial: Trial, labels: Labels, images: ImageSpool
    ) -> tuple[dict[str, Any], Iterator[Imported]]:
        recipe = self.recipe
        where = self.archive.name_of(trial.tar or trial.stem)
        unlabelled = self._gather_images(trial, labels, where, images)
        has_image = np.zeros(len(labels), bool)
        has_image[images.frames()] = True
        episodes = list(
            plan_episodes(
                labels,
                has_image,
                frame_skip=recipe.frame_skip,
                all_phases=recipe.all_phases,
                bridge_gaps=recipe.bridge_gaps,
            )
        )
        if not episodes:
            cause = "no step of this trial has both an image and an action"
            raise DatasetError(where, cause, limits.GET_AGAIN)
        settings = {
            "trial": trial.stem.name,
            "highscore": trial.highscore,
            "content": self.identify(trial, labels),
            "has_episode_ids": not np.isnan(labels.episode_ids).all(),
            "emulator": {
                "frame_skip": recipe.frame_skip,
                "repeat_action_probability": 0.0,
                "pooled": recipe.frame_skip > 1,
            },
            "frames_without": {
                "action": int(np.isnan(labels.actions).sum()) + unlabelled,
                "image": int((~has_image).sum()),
                "reward": int(np.isnan(labels.rewards).sum()),
            },
        }

        if recipe.rewards_clipped is None:  # The user's own processor made them.
            settings["rewards_relabelled"] = True

        def image(frame: int) -> frames.Frame:
            return frames.decode(images[frame], f"{where}, frame {frame + labels.first_frame}")

        def steps() -> Iterator[Imported]:
            for episode in episodes:
                yield from self._steps(episode, labels, image)

        return settings, steps()

    def _gather_images(self, trial: Trial, labels: Labels, where: str, images: ImageSpool) -> int:
        """Puts the labelled images in `images`, and returns how many have no label."""
        sizes = set()
        unlabelled = 0
        for name, png in self.archive.images(trial, lambda: len(images)):
            self._go_on()
            match = FRAME_ID.fullmatch(name.lower())
            if not match or match[1] != labels.prefix:
                unlabelled += 1
                continue
            frame = int(match[2]) - labels.first_frame
            if not 0 <= frame < len(labels):
                unlabelled += 1
                continue
            sizes.add(frames.image_size(png, f"{where}, {name}.png"))
            if len(sizes) > 1:
                raise DatasetError(where, f"its images have the sizes {sizes}", limits.GET_AGAIN)
            if frame not in images:
                images[frame] = png
            elif images[frame] != png:
                raise DatasetError(where, f"it holds two images named {name}", limits.GET_AGAIN)
        return unlabelled

    def _steps(
        self, episode: PlannedEpisode, labels: Labels, image: Callable[[int], frames.Frame]
    ) -> Iterator[Imported]:
        recipe = self.recipe
        pressed = labels.actions[episode.frames].astype(int)
        actions = np.array(projection(recipe.game))[pressed]
        if not episode.has_start:
            yield Edge.CUT_START
        for step, frame in enumerate(episode.frames.tolist()):
            self._go_on()
            pixels = image(frame)
            previous_pixels = pixels
            previous_frame = int(episode.previous_frames[step])
            if previous_frame != frame:
                previous_pixels = image(previous_frame)
            observation = recipe.frame_processor(pixels, previous_pixels)
            reward = recipe.reward_processor(float(episode.rewards[step]))
            terminal = episode.has_end and step == len(actions) - 1
            yield ImportedStep(observation, actions[step], reward, terminal)
        yield Edge.CUT_END

    def _go_on(self) -> None:
        """Counts a frame. Raises a CancelledError if another trial has failed."""
        if self.stop.is_set():
            raise CancelledError
        self.on_frame()


def _matches_first_release_digest(settings: dict[str, Any], labels: Labels, size: int) -> bool:
    """The first release knew a trial's images only by their size."""
    return bool(settings.get("trial_digest") == _digest_of_labels(labels, size))


def _digest_of_labels(labels: Labels, *more: int) -> str:
    values = [labels.episode_ids, labels.scores, labels.rewards, labels.actions]
    return digest(np.nan_to_num(np.concatenate([*values, [labels.first_frame, *more]]), nan=0.5))
