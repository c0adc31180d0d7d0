"""Turns a JAX buffer's stacked transitions back into steps and episodes."""

import collections
from typing import NoReturn

from offline_replay.convert.jax_buffer.checkpoint_file import CheckpointFile, Step, Transition
from offline_replay.errors import DatasetError
from offline_replay.formats.writing.writer import ReplayWriter
from offline_replay.system.arrays import Array

_LONGEST_HORIZON_SOUGHT = 32


class Unstacker:
    """Writes each transition's newest frame, action and reward, and counts what it finds."""

    def __init__(self, file: CheckpointFile, first: Transition, writer: ReplayWriter) -> None:
        self.counts = dict.fromkeys(("steps", "episodes", "terminals", "timeouts", "repeats"), 0)
        self._file, self._writer = file, writer
        self._shape, self._dtype = first.state.shape, first.state.dtype
        self._stack = first.state.shape[-1]
        self._horizon = _HorizonTest()
        self._last: Transition | None = None
        self._episode_steps = 0
        self._repeats_due = 0
        # A repeat of a terminal has a blanked stack too, so that shows no start.
        blank = self._stack > 1 and _is_first_state(first.state) and not first.is_terminal
        self._has_start = blank or not file.overwritten
        if not self._has_start:
            writer.mark_cut_start()

    def add(self, transition: Transition) -> None:
        state, last = transition.state, self._last
        for stack in (state, transition.next_state):
            if (stack.shape, stack.dtype) != (self._shape, self._dtype):
                self._refuse_as_damaged("its states differ in shape or dtype")
        if self._repeats_due and last is not None and _repeats(transition, last):
            self._repeats_due -= 1
            self.counts["repeats"] += 1
            return
        self._repeats_due = 0
        if not _is_one_step_on(state, transition.next_state):
            self._refuse_horizon()
        if self._stack == 1:
            self._horizon.add(transition)
        if last is not None and (last.is_terminal or not _same(state, last.next_state)):
            if not _is_first_state(state):
                self._refuse_as_damaged("a state neither follows the last nor begins an episode")
            self._end_in_timeout()
        self._write(
            Step(state[..., -1], transition.action, transition.reward), transition.is_terminal
        )
        self._last = transition

    def finish(self) -> None:
        """The accumulator's newest step is in no transition yet."""
        if self._stack == 1 and not self._horizon.is_one():
            self._refuse_horizon()
        waiting, last = self._file.waiting, self._last
        if len(waiting) < 2:
            self._end_in_timeout()
        elif last is None or not _same(waiting[-1].observation, last.next_state[..., -1]):
            self._refuse_horizon()
        if waiting:
            self._write(waiting[-1], terminal=False)
        self._writer.end_episode(has_end=False)

    def _write(self, step: Step, terminal: bool) -> None:
        self._writer.add(step.observation, step.action[()], step.reward[()], terminal)
        self.counts["steps"] += 1
        self.counts["episodes"] += not self._episode_steps
        self._episode_steps += 1
        if terminal:
            # Dopamine writes it again as each older frame leaves the stack.
            frames = min(self._episode_steps, self._stack) if self._has_start else self._stack
            self._repeats_due = frames - 1
            self._close_episode("terminals")

    def _end_in_timeout(self) -> None:
        if self._episode_steps:
            self._writer.end_episode()
            self._close_episode("timeouts")

    def _close_episode(self, ending: str) -> None:
        self.counts[ending] += 1
        self._episode_steps, self._has_start = 0, True

    def _refuse_horizon(self) -> NoReturn:
        raise DatasetError(
            self._file.path,
            "its next states are not one step after their states. Unless the file is damaged, the "
            "agent's update_horizon was above 1, so its rewards are n-step sums, from which those "
            "of single steps cannot be recovered",
            "Log such an agent while it trains, with offline_replay.adapters.online_logging",
        )

    def _refuse_as_damaged(self, cause: str) -> NoReturn:
        # With static frames, this is also how an n-step buffer first shows.
        remedy = "Copy it again, and check that the agent's update_horizon was 1"
        raise DatasetError(self._file.path, cause, remedy)


class _HorizonTest:
    """Stacks of one frame do not overlap, so the horizon shows only in where next states recur."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[int, bool]] = collections.deque(
            maxlen=_LONGEST_HORIZON_SOUGHT
        )
        self._matches: collections.Counter[int] = collections.Counter()  # by distance
        self._breaks = 0

    def add(self, transition: Transition) -> None:
        state, following = hash(transition.state.tobytes()), hash(transition.next_state.tobytes())
        for distance, (earlier, was_terminal) in enumerate(self._recent, 1):
            if was_terminal:
                # An episode's last n transitions all lead to its terminal state.
                self._breaks += distance == 1 and transition.is_terminal and earlier == following
                break
            if earlier == state:
                self._matches[distance] += 1
            elif distance == 1:
                self._breaks += 1
        self._recent.appendleft((following, transition.is_terminal))

    def is_one(self) -> bool:
        return self._matches[1] >= max(self._breaks, *self._matches.values(), 0)


def _same(first: Array, second: Array) -> bool:
    """By their bytes, so that NaN equals itself."""
    return first is second or first.tobytes() == second.tobytes()


def _is_first_state(state: Array) -> bool:
    return not state[..., :-1].any()


def _is_one_step_on(state: Array, following: Array) -> bool:
    """Whether following[..., :-1] is state[..., 1:]. Flat arrays compare many times faster."""
    size, stack = state.itemsize, state.shape[-1]
    before, after = (array.reshape(-1).view(f"u{size}") for array in (state, following))
    differs = before[1:] != after[:-1]
    differs[stack - 1 :: stack] = False
    return not differs.any()


def _repeats(transition: Transition, terminal: Transition) -> bool:
    pairs = (
        (transition.state[..., -1], terminal.state[..., -1]),
        (transition.next_state[..., -1], terminal.next_state[..., -1]),
        (transition.action, terminal.action),
        (transition.reward, terminal.reward),
    )
    return transition.is_terminal and all(_same(*pair) for pair in pairs)
