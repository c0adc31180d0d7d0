"""The options that every kind of batch takes. `Dataset.transitions` describes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

Transform = Callable[[Any], Any]


class Options(NamedTuple):
    stack_size: int
    seed: int | None
    clip_rewards: bool
    channels_first: bool
    full_action_set: bool
    balance_games: bool
    transform: Transform | None
    threads: int
