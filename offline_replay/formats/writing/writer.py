"""Writes steps as Dopamine replay logs, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from offline_replay.errors import UsageError, require_positive
from offline_replay.formats import games
from offline_replay.formats.episode_record import EpisodeRecord
from offline_replay.formats.metadata import Metadata, parse_metadata
from offline_replay.formats.writing import publishing
from offline_replay.formats.writing.column_spool import ColumnSpool
from offline_replay.formats.writing.step_schema import (
    as_numbers,
    column_dtype,
    quick_test,
    require_fit,
)
from offline_replay.formats.writing.suffix_files import EpisodeMarks, suffix_files

_STEPS_AT_A_TIME = 512


class ReplayWriter:
    """Appends steps or episodes to a folder, as replay logs that Dopamine's buffer loads.

    A suffix appears all at once, when it is full or on `close`. The first step settles the
    columns and their shapes. Leaving a `with` block closes the writer, even after an exception.

    Args:
        folder: Where the files go, as in "data/Pong/1/replay_logs".
        stack_size: Each episode gets `stack_size - 1` rows of padding.
        rows_per_suffix: A suffix holds whole episodes, and passes this only if one episode does.
        first_suffix: The default follows the folder's last. No suffix is ever overwritten.
        game, environment: The ALE game or the Gymnasium id that was played.
        num_actions, full_action_set: The number of actions, and whether they are ALE's 18.
        rewards_clipped: Whether rewards were clipped to [-1, 1].
        settings: Anything fit for JSON, to keep with each suffix.
        dtypes: A dtype by column name. By default rewards are float32, whole actions int32,
            and the rest as in the first step.

    Example:
        with ReplayWriter("logs/replay_logs", stack_size=1) as writer:
            writer.add(observation, action, reward, terminated, timeout=truncated)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        stack_size: int = 4,
        rows_per_suffix: int | None = 1_000_000,
        first_suffix: int | None = None,
        game: str | None = None,
        environment: str | None = None,
        num_actions: int | None = None,
        full_action_set: bool = False,
        rewards_clipped: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, DTypeLike] | None = None,
    ) -> None:
        require_positive(stack_size=stack_size)
        if rows_per_suffix is not None:
            require_positive(rows_per_suffix=rows_per_suffix)
        self._metadata = Metadata(
            game=None if game is None else games.find_game(game) or game,
            environment=environment,
            num_actions=None if num_actions is None else int(num_actions),
            full_action_set=bool(full_action_set),
            rewards_clipped=None if rewards_clipped is None else bool(rewards_clipped),
            settings=dict(settings or {}),
        )
        try:  # Now, not after a million steps.
            parse_metadata(self._metadata.to_json().encode(), "The writer's arguments")
        except TypeError as error:
            raise UsageError(f"settings must be fit for JSON: {error}.") from None
        self.folder = publishing.local_folder(folder)
        if first_suffix is not None:
            if first_suffix < 0:
                raise UsageError(f"first_suffix must be at least 0, not {first_suffix}.")
            publishing.require_free(self.folder, first_suffix)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.suffixes: list[int] = []  # the finished ones
        self._stack_size = int(stack_size)
        self._rows_per_suffix = rows_per_suffix
        self._next_suffix = first_suffix
        self._dtypes = dict(dtypes or {})
        self._columns: dict[str, ColumnSpool] = {}
        self._quick_tests: dict[str, Callable[[Any], bool]] = {}
        self._marks = EpisodeMarks()
        self._episode_steps = 0
        self._has_start = True
        self._closed = False
        self._torn = False  # A write was interrupted, so the columns may be out of step.

    @property
    def settings(self) -> dict[str, Any]:
        """Kept with each suffix, as they stand when it is finished."""
        return self._metadata.settings

    def add(
        self,
        observation: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        terminal: bool,
        timeout: bool = False,
        **extras: ArrayLike,
    ) -> None:
        """Appends an `observation`, the `action` taken from it, and the `reward` that followed.

        `terminal` or `timeout` ends the episode. Other keywords become extra columns.
        """
        row: Mapping[str, Any] = {
            "observation": observation,
            "action": action,
            "reward": reward,
            "terminal": 1 if terminal else 0,
            **extras,
        }
        if not self._plainly_fits(row):
            row = self._checked(row, None)
        self._begin_write()
        for name, value in row.items():
            self._columns[name].append(value)
        self._episode_steps += 1
        self._torn = False
        if terminal or timeout:
            self.end_episode()

    def add_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        terminated: bool = True,
        has_start: bool = True,
        has_end: bool = True,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Appends a whole episode, whose columns are read a slice at a time.

        Args:
            observations, actions, rewards: One entry for each step.
            terminated: False if the episode ended in a time-out.
            has_start, has_end: False if the episode was cut at that end.
            extras: More columns, by name.
        """
        if self._episode_steps:
            raise UsageError("An episode begun with add() is still open. Call end_episode() first.")
        columns = {"observation": observations, "action": actions, "reward": rewards}
        if clash := {*columns, "terminal"} & {*(extras or {})}:
            raise UsageError(f"An extra column cannot be named {clash.pop()!r}.")
        terminals = np.zeros(len(actions), np.uint8)
        terminals[-1:] = terminated and has_end
        columns = {**columns, "terminal": terminals, **(extras or {})}
        lengths = {name: len(values) for name, values in columns.items() if name != "terminal"}
        if set(lengths.values()) != {len(terminals)} or not len(terminals):
            raise UsageError(f"An episode's columns need one length of 1 or more, not {lengths}.")
        try:
            for start in range(0, len(terminals), _STEPS_AT_A_TIME):
                count = min(_STEPS_AT_A_TIME, len(terminals) - start)
                part = {name: values[start : start + count] for name, values in columns.items()}
                rows = self._checked(part, count)
                self._begin_write()
                for name, values in rows.items():
                    self._columns[name].extend(values)
                self._episode_steps += count
                self._torn = False
        except BaseException:
            self._drop_episode()
            raise
        self._has_start &= bool(has_start)
        self.end_episode(has_end=has_end)

    def mark_cut_start(self) -> None:
        """Says that the open episode, or else the next, began before its first step here."""
        self._has_start = False

    def end_episode(self, *, has_end: bool = True) -> None:
        """Ends the open episode, if any: as a time-out, or with `has_end=False` as a cut."""
        if not self._episode_steps:
            return
        rows = self._stack_size - 1 + self._episode_steps
        limit = self._rows_per_suffix
        if limit is not None and self._marks.rows + rows + self._stack_size > limit:
            self.finish_suffix()
        self._begin_write()
        for column in self._columns.values():
            column.keep()
        self._marks.add(rows, self._episode_steps, self._has_start, has_end)
        self._episode_steps = 0
        self._has_start = True
        self._torn = False

    def finish_suffix(self) -> None:
        """Makes the episodes that have ended so far visible, as one suffix."""
        self._require_usable()
        if not self._marks.rows:
            return
        self._torn = True
        files = suffix_files(self._columns, self._marks, self._metadata, self._stack_size)
        suffix = publishing.publish_suffix(self.folder, self._next_suffix, files)
        self.suffixes.append(suffix)
        if self._next_suffix is not None:
            self._next_suffix += 1
        self._marks = EpisodeMarks()
        self._torn = False

    def close(self) -> None:
        """Finishes the last suffix. An episode that is still open is kept, marked as cut."""
        if self._closed:
            return
        try:
            self.end_episode(has_end=False)
            self.finish_suffix()
        finally:
            self.discard()

    def discard(self) -> None:
        """Closes the writer and drops every step that is not yet in a finished suffix."""
        self._closed = True
        for column in self._columns.values():
            column.close()

    def __enter__(self) -> ReplayWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._torn and exception[0] is not None:
            self.discard()
        self.close()

    def _plainly_fits(self, row: Mapping[str, Any]) -> bool:
        tests = self._quick_tests
        return row.keys() == tests.keys() and all(tests[name](row[name]) for name in row)

    def _checked(self, values: Mapping[str, Any], count: int | None) -> dict[str, NDArray[Any]]:
        """One step, or `count` steps, as arrays. Nothing is written until all of them pass."""
        self._require_usable()
        arrays = {name: as_numbers(name, value) for name, value in values.items()}
        lead = () if count is None else (count,)
        if not self._columns:
            dtypes = {n: column_dtype(n, a, self._dtypes.get(n)) for n, a in arrays.items()}
            self._columns = {
                name: ColumnSpool(self.folder, array.shape[len(lead) :], dtypes[name])
                for name, array in arrays.items()
            }
            self._quick_tests = {
                n: quick_test(n, c.shape, c.dtype) for n, c in self._columns.items()
            }
        if arrays.keys() != self._columns.keys():
            raise UsageError(
                f"This step has the columns {sorted(arrays)}, and the first had "
                f"{sorted(self._columns)}. Give every step the same ones."
            )
        for name, column in self._columns.items():
            require_fit(name, arrays[name], lead + column.shape, column.dtype)
        return arrays

    def _begin_write(self) -> None:
        self._require_usable()
        self._torn = True
        if not self._episode_steps:
            for column in self._columns.values():
                for _ in range(self._stack_size - 1):
                    column.append(0)

    def _drop_episode(self) -> None:
        if self._episode_steps and not self._torn:
            for column in self._columns.values():
                column.drop_waiting()
            self._episode_steps = 0

    def _require_usable(self) -> None:
        if self._closed or self._torn:
            state = "is closed" if self._closed else "failed in the middle of a write"
            raise UsageError(f"The writer of {self.folder} {state}. Make a new one.")


def add_record(writer: ReplayWriter, episode: EpisodeRecord) -> None:
    core = (episode.columns["observation"], episode.actions, episode.rewards)
    marks = {name: getattr(episode, name) for name in ("terminated", "has_start", "has_end")}
    writer.add_episode(*core, **marks, extras=episode.extras)
