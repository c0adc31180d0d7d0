"""Turns a JAX buffer's stacked transitions back into steps and episodes."""

import collections
from collections.abc import Iterable, Iterator
from typing import NoReturn

from offline_replay.datasets.jax_buffer.checkpoint_file import CheckpointFile, Step, Transition
from offline_replay.datasets.suffix_writing import Edge, Imported, ImportedStep
from offline_replay.errors import DatasetError
from offline_replay.system.arrays import Array

_LONGEST_HORIZON_SOUGHT = 32


class Unstacker:
    """Yields each transition's newest frame, action and reward, and counts what it finds."""

    def __init__(self, file: CheckpointFile, first: Transition) -> None:
        self.counts = {"terminals": 0, "timeouts": 0, "repeats": 0}
        self._file = file
        self._shape = first.state.shape
        self._dtype = first.state.dtype
        self._stack = first.state.shape[-1]
        self._horizon = _HorizonTest()
        self._last: Transition | None = None
        self._episode_steps = 0
        self._repeats_due = 0
        # A repeat of a terminal has a blanked stack too, so that shows no start.
        blank = self._stack > 1 and _is_first_state(first.state) and not first.is_terminal
        self._has_start = blank or not file.overwritten

    def steps(self, transitions: Iterable[Transition]) -> Iterator[Imported]:
        """Yields the steps of all the file's transitions, and the edges of their episodes.

        Raises:
            DatasetError: The buffer is damaged, or its update horizon was above 1.
        """
        if not self._has_start:
            yield Edge.CUT_START
        for transition in transitions:
            yield from self._unstack(transition)
        yield from self._finish()

    def _unstack(self, transition: Transition) -> Iterator[Imported]:
        state = transition.state
        last = self._last
        for stack in (state, transition.next_state):
            if stack.shape != self._shape or stack.dtype != self._dtype:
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
            yield from self._end_in_timeout()
        step = Step(state[..., -1], transition.action, transition.reward)
        yield self._take(step, transition.is_terminal)
        self._last = transition

    def _finish(self) -> Iterator[Imported]:
        """Yields the accumulator's newest step, which is in no transition yet."""
        if self._stack == 1 and not self._horizon.is_one():
            self._refuse_horizon()
        waiting = self._file.waiting
        last = self._last
        if len(waiting) < 2:
            yield from self._end_in_timeout()
        elif last is None or not _same(waiting[-1].observation, last.next_state[..., -1]):
            self._refuse_horizon()
        if waiting:
            yield self._take(waiting[-1], terminal=False)
        yield Edge.CUT_END

    def _take(self, step: Step, terminal: bool) -> ImportedStep:
        self._episode_steps += 1
        if terminal:
            # Dopamine writes it again as each older frame leaves the stack.
            frames = self._stack
            if self._has_start:
                frames = min(self._episode_steps, self._stack)
            self._repeats_due = frames - 1
            self._close_episode("terminals")
        return ImportedStep(step.observation, step.action[()], step.reward[()], terminal)

    def _end_in_timeout(self) -> Iterator[Edge]:
        if self._episode_steps:
            yield Edge.TIMEOUT
            self._close_episode("timeouts")

    def _close_episode(self, ending: str) -> None:
        self.counts[ending] += 1
        self._episode_steps = 0
        self._has_start = True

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
    """Tells whether a buffer whose stacks have one frame holds single steps.

    Such stacks do not overlap. But with an update horizon of n, a next state comes again as the
    state n transitions later, so this counts such matches at each distance.
    """

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[int, bool]] = collections.deque(
            maxlen=_LONGEST_HORIZON_SOUGHT
        )
        self._matches: collections.Counter[int] = collections.Counter()  # by distance
        self._breaks = 0

    def add(self, transition: Transition) -> None:
        state = hash(transition.state.tobytes())
        following = hash(transition.next_state.tobytes())
        for distance, (earlier, was_terminal) in enumerate(self._recent, 1):
            if was_terminal:
                # An episode's last n transitions all lead to its terminal state.
                if distance == 1 and transition.is_terminal and earlier == following:
                    self._breaks += 1
                break
            if earlier == state:
                self._matches[distance] += 1
            elif distance == 1:
                self._breaks += 1
        self._recent.appendleft((following, transition.is_terminal))

    def is_one(self) -> bool:
        return self._matches[1] >= max(self._breaks, *self._matches.values(), 0)


def _same(first: Array, second: Array) -> bool:
    """Compares arrays by their bytes, so that NaN equals itself."""
    return first is second or first.tobytes() == second.tobytes()


def _is_first_state(state: Array) -> bool:
    return not state[..., :-1].any()


def _is_one_step_on(state: Array, following: Array) -> bool:
    """Whether following[..., :-1] is state[..., 1:]. Flat arrays compare many times faster."""
    stack = state.shape[-1]
    bits = f"u{state.itemsize}"
    before = state.reshape(-1).view(bits)
    after = following.reshape(-1).view(bits)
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
