"""Which frames of a trial become steps, with what rewards, in which episodes."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from offline_replay.convert.atari_head.labels import Labels

_OPENING_FRAMES = 16  # The first frame of a resumed game can still show the reset screen.


@dataclasses.dataclass(frozen=True)
class PlannedEpisode:
    """Frames are positions in the trial's labels."""

    frames: NDArray[np.int64]
    previous_frames: NDArray[np.int64]  # to pool with; the frame itself where there is none
    rewards: NDArray[np.float64]
    has_start: bool
    has_end: bool


def plan_episodes(
    labels: Labels,
    has_image: NDArray[np.bool_],
    *,
    frame_skip: int,
    all_phases: bool,
    bridge_gaps: bool,
) -> Iterator[PlannedEpisode]:
    """A step is a frame, its action, and the rewards from that frame up to the next step's.

    A step whose frame lacks an action or an image is left out. That cuts its episode in two,
    unless `bridge_gaps` lets the step before it run on to the next good one.
    """
    starts, placed = _episode_starts(labels.episode_ids)
    usable = has_image & placed & ~np.isnan(labels.actions)
    earned = np.concatenate([[0.0], np.nancumsum(labels.rewards)])
    starts_a_game = _starts_a_game(labels, earned, [*starts, len(labels)][1])
    for start, stop in itertools.pairwise([*starts, len(labels)]):
        for phase in range(min(frame_skip, stop - start) if all_phases else 1):
            grid = np.arange(start + phase, stop, frame_skip)
            kept = np.flatnonzero(usable[grid])
            gaps = np.flatnonzero((np.diff(kept) > 1) & (not bridge_gaps)) + 1
            for piece in np.split(kept, gaps) if len(kept) else []:
                frames = grid[piece]
                to_the_end = bridge_gaps or piece[-1] == len(grid) - 1
                edges = np.append(frames, stop if to_the_end else frames[-1] + frame_skip)
                if bridge_gaps:
                    edges[0] = grid[0]
                pools = (frame_skip > 1) & (frames > start) & has_image[frames - 1]
                yield PlannedEpisode(
                    frames=frames,
                    previous_frames=frames - pools,
                    rewards=np.diff(earned[edges]),
                    has_start=bool(edges[0] == grid[0] and (start > 0 or starts_a_game)),
                    has_end=bool(to_the_end and stop < len(labels)),
                )


def _episode_starts(ids: NDArray[np.float64]) -> tuple[list[int], NDArray[np.bool_]]:
    """Where episode_id changes, and which frames surely lie in the episode that this implies."""
    known = np.flatnonzero(~np.isnan(ids))
    changes = np.flatnonzero(np.diff(ids[known]))
    placed = np.ones(len(ids), bool)
    for change in changes:
        placed[known[change] + 1 : known[change + 1]] = False
    return [0, *known[changes + 1].tolist()], placed


def _starts_a_game(labels: Labels, earned: NDArray[np.float64], first_end: int) -> bool:
    """False for a trial that goes on from a saved game, as a score it has not earned shows."""
    scored = np.flatnonzero(~np.isnan(labels.scores[:first_end]))[:_OPENING_FRAMES]
    return labels.first_frame <= 1 and all(
        labels.scores[frame] in (0, earned[frame], earned[frame + 1]) for frame in scored
    )
