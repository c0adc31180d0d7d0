"""Yields the episodes of one shard, which make one packed suffix."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.datasets import output_folder
from offline_replay.datasets.unplugged.catalogue import Shard
from offline_replay.datasets.unplugged.episodes import (
    EpisodesInOrder,
    RewardPlacer,
    without_last_row,
)
from offline_replay.datasets.unplugged.png_frames import PngError, PngFrames
from offline_replay.datasets.unplugged.records import Records
from offline_replay.errors import DatasetError, warn
from offline_replay.storage.formats.byte_stream import ByteStream
from offline_replay.storage.formats.episode_record import EpisodeRecord
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.metadata import PARTIAL_DOWNLOAD, PUBLIC_MARK
from offline_replay.storage.formats.reward_rows import ends_in_garbage
from offline_replay.system.all_cores import OnProgress

SOURCE = "RL Unplugged"

# The share of a shard's work that is done by the end of each stage. The rest is packing.
_READ = 0.6
_WRITTEN = 0.7
_LISTS = {
    "observations": "bytes",
    "actions": "integers",
    "clipped_rewards": "floats",
    "discounts": "floats",
}


@contextlib.contextmanager
def reading(
    shard: Shard,
    spool_folder: Path,
    rewards: str,
    on_progress: OnProgress,
    hold_until: threading.Event | None = None,
    enough_steps: int | None = None,
) -> Iterator[tuple[dict[str, Any], Iterator[EpisodeRecord]]]:
    """Reads a shard, and gives its settings and its episodes in the order of play.

    Args:
        shard: The file to read.
        spool_folder: Where the episodes wait, in a nameless file.
        rewards: "earned" or "published".
        on_progress: Gets the share of the shard's work that is done.
        hold_until: The episodes do not end, and so their suffix does not appear, until it is set.
        enough_steps: Stops reading after the episode that reaches this many. If the shard has
            more, the settings say that this is a part.

    Raises:
        DatasetError: The shard is damaged or empty.
    """
    done = 0.0
    location = shard.location.calling_while_waiting(lambda: on_progress(done))
    size = location.size()
    settings: dict[str, Any] = {"shard": str(location), "reward_rows": rewards, **PUBLIC_MARK}
    place = RewardPlacer(rewards, location)
    with EpisodesInOrder(spool_folder, rewards) as episodes:
        checkpoints = set()
        with ByteStream(location) as stream:
            records = Records(stream)
            for features in records:
                try:
                    checkpoints.add(_add(features, shard.suffix, records.number, place, episodes))
                except _NotAnEpisodeError as error:
                    raise stream.damaged(f"record {records.number} {error}") from None
                del features  # before the next is read
                if enough_steps is not None:
                    done = _READ * min(1, episodes.steps / enough_steps)
                elif size:
                    done = _READ * min(1, stream.source_bytes_read / size)
                on_progress(done)
                if enough_steps is not None and episodes.steps >= enough_steps:
                    if records.has_more():
                        first_episodes = episodes.count_first(shard.suffix)
                        settings[PARTIAL_DOWNLOAD] = {"first_episodes": first_episodes}
                        settings["records"] = records.number + 1
                    break
            settings.update(checksum=records.checksum, bytes=stream.source_bytes_read)
        if not len(episodes):
            raise DatasetError(location, "it holds no step", "Copy or download it again")
        strays = checkpoints - {shard.suffix}
        if strays:
            warn(
                f"{location} also holds episodes of checkpoint {min(strays)}. "
                f"All of its episodes are kept, in suffix {shard.suffix}."
            )
        yield settings, _in_order(episodes, on_progress, hold_until)


def _in_order(
    episodes: EpisodesInOrder, on_progress: OnProgress, hold_until: threading.Event | None
) -> Iterator[EpisodeRecord]:
    for count, (_, episode) in enumerate(episodes, 1):
        yield episode
        on_progress(_READ + (_WRITTEN - _READ) * count / len(episodes))
    while hold_until is not None and not hold_until.wait(0.1):
        on_progress(_WRITTEN)  # This raises if another shard has failed.


def share_done(packed: float) -> float:
    """Returns the share of a shard's work that is done once this share of it is packed."""
    return _WRITTEN + (1 - _WRITTEN) * packed


def require_same_content(shard: Shard, folder: Path, settings: Mapping[str, Any]) -> None:
    """Raises a DatasetError unless the suffix with these settings was made from this shard."""
    is_part = PARTIAL_DOWNLOAD in settings
    if not is_part and _ending(shard.location, settings["bytes"]) == settings["checksum"]:
        return
    with ByteStream(shard.location) as stream:  # it may have been gunzipped, or gzipped anew
        records = Records(stream)
        if is_part:
            records.skip(settings["records"])
        else:
            records.skip_to_end()
    if records.checksum != settings["checksum"]:
        cause = f"its suffix {shard.suffix} was made from other data than {shard.location}"
        raise DatasetError(folder, cause, output_folder.USE_ANOTHER_FOLDER)


def _ending(location: Location, expected_size: int) -> str | None:
    """Returns a file's last eight bytes, a gzip's checksum, or None if it has another size."""
    if location.size() != expected_size:
        return None
    with location.explaining_failures(), location.open() as file:
        file.seek(expected_size - 8)
        return file.read(8).hex()


class _NotAnEpisodeError(Exception):
    """Says what is wrong with a record."""


def _add(
    features: Mapping[str, Any],
    suffix: int,
    position: int,
    place: RewardPlacer,
    episodes: EpisodesInOrder,
) -> int:
    """Adds a record's episode to `episodes`, and returns its checkpoint.

    The older edition names no checkpoint and no episode, so `suffix` and `position` stand in.
    """

    def values(name: str, kind: str) -> Any:
        if name not in features:
            return ()
        return getattr(features[name], kind).value

    lists = {name: values(name, kind) for name, kind in _LISTS.items()}
    lengths = {name: len(entries) for name, entries in lists.items()}
    if len(set(lengths.values())) > 1 or not lengths["actions"]:
        listing = ", ".join(f"{count:,} {name}" for name, count in lengths.items())
        raise _NotAnEpisodeError(f"is not an Atari episode: it has {listing}")
    actions = np.array(lists["actions"], np.int64)
    rewards = np.array(lists["clipped_rewards"], np.float32)
    checkpoint: int = next(iter(values("checkpoint_idx", "integers")), suffix)
    number = next(iter(values("episode_idx", "integers")), position)
    frames = PngFrames(lists["observations"])
    columns: dict[str, Any] = {"observation": frames, "action": actions, "reward": rewards}
    terminated = lists["discounts"][-1] == 0
    unclipped = np.array(values("unclipped_rewards", "floats"), np.float32)
    try:
        if checkpoint == 0 and any(ends_in_garbage(actions, r) for r in (rewards, unclipped)):
            columns = without_last_row(columns)
            terminated = False
            actions = columns["action"]
            rewards = columns["reward"]
        if not np.isfinite(rewards).all() or (actions != actions.astype(np.int32)).any():
            raise _NotAnEpisodeError("has a reward that is not finite, or an action past 32 bits")
        if len(actions):
            columns["reward"] = place(rewards, terminated)
            episodes.add(checkpoint, number, columns, terminated)
    except PngError as error:
        raise _NotAnEpisodeError(f"has a frame that is {error}") from None
    return checkpoint
