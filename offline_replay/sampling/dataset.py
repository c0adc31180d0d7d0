"""`open_dataset`, and the kinds of batch that a dataset gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.opening import open_checkpoints
from offline_replay.dataset.selection import Selection
from offline_replay.formats.discovery import Paths, find_checkpoints
from offline_replay.formats.file_choice import Names

# The methods import these themselves: they load Numba, which listing episodes does not need.
if TYPE_CHECKING:
    from offline_replay.sampling.prioritized import PrioritizedTransitions
    from offline_replay.sampling.sequences import Sequences
    from offline_replay.sampling.states import States
    from offline_replay.sampling.transitions import Transitions


def open_dataset(
    path: Paths,
    *,
    games: Names = None,
    runs: Names = None,
    suffixes: Names = None,
    storage: str = "packed",
    skip_bad: bool = False,
) -> Dataset:
    """Opens a checkpoint, a run, a game, a root of games, or a list of any of these.

    Frames are packed, or loaded with storage="memory", only once something needs them.
    `skip_bad` leaves out damaged checkpoints with a warning each, and so reads all frames now.
    """
    found = find_checkpoints(path, games, runs, suffixes, skip_missing=skip_bad)
    return Dataset(Corpus(open_checkpoints(found, storage, skip_bad)))


class Dataset(Selection):
    """The real steps of some checkpoints.

    Each kind of batch also takes the options seed, clip_rewards, channels_first,
    full_action_set, balance_games, transform and threads.
    """

    def transitions(
        self, stack_size: int = 4, update_horizon: int = 1, gamma: float = 0.99, **options: Any
    ) -> Transitions:
        from offline_replay.sampling.source import Options
        from offline_replay.sampling.transitions import Transitions

        chosen = Options(stack_size, **options)
        return Transitions(self._corpus, self._table, update_horizon, gamma, chosen)

    def sequences(
        self,
        length: int,
        stack_size: int = 4,
        gamma: float = 1.0,
        complete_only: bool = True,
        **options: Any,
    ) -> Sequences:
        from offline_replay.sampling.sequences import Sequences
        from offline_replay.sampling.source import Options

        chosen = Options(stack_size, **options)
        return Sequences(self._corpus, self._table, length, gamma, complete_only, chosen)

    def states(
        self,
        stack_size: int = 4,
        with_previous: bool = False,
        with_next: bool = False,
        **options: Any,
    ) -> States:
        from offline_replay.sampling.source import Options
        from offline_replay.sampling.states import States

        chosen = Options(stack_size, **options)
        return States(self._corpus, self._table, with_previous, with_next, chosen)

    def prioritized_transitions(
        self,
        *,
        exponent: float = 0.6,
        epsilon: float = 1e-6,
        beta: float = 0.4,
        final_beta: float = 1.0,
        beta_steps: int = 1_000_000,
        **transitions: Any,
    ) -> PrioritizedTransitions:
        """Also takes the arguments of `transitions`."""
        from offline_replay.sampling.prioritized import PrioritizedTransitions

        source = self.transitions(**transitions)
        return PrioritizedTransitions(source, exponent, epsilon, (beta, final_beta, beta_steps))
