"""The settings of the run whose objective is being called, for the arguments that it leaves out."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optax


@dataclasses.dataclass(frozen=True)
class RunDefaults:
    """`network` has OfflineNetwork's arguments. With None, they follow their gin bindings."""

    network: Mapping[str, Any] | None = None
    optimizer: Callable[[], optax.GradientTransformation] | None = None
    # Which of OfflineNetwork's arguments were left out, and "optimizer" if that was asked for.
    used: set[str] = dataclasses.field(default_factory=set)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[RunDefaults] = contextvars.ContextVar("run_defaults")


def run_defaults() -> RunDefaults:
    return _current.get(None) or RunDefaults()
