"""Environments that take orders in batches, in this process or in another.

ALE holds the GIL while it emulates, so only processes use more cores. They are plain
subprocesses: a fork hangs once JAX has run, and multiprocessing would run the user's script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

from offline_replay.errors import OfflineReplayError
from offline_replay.play import environments
from offline_replay.play.atari import AtariGame
from offline_replay.play.environments import Environment

_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Order(NamedTuple):
    place: int  # which of the host's environments
    seed: int | None  # starts an episode; with None, the action is taken
    action: Any = None


class Outcome(NamedTuple):
    observation: Any
    reward: float
    terminal: bool
    game_over: bool
    ram: Any


class Host:
    """Makes more environments like its first as orders call for them."""

    def __init__(self, first: Environment) -> None:
        self._environments = [first]
        self._orders: list[Order] = []

    def send(self, orders: list[Order]) -> None:
        self._orders = orders

    def receive(self) -> list[Outcome]:
        return [self._carry_out(order) for order in self._orders]

    def _carry_out(self, order: Order) -> Outcome:
        while order.place >= len(self._environments):
            self._environments.append(environments.another(self._environments[0]))
        environment = self._environments[order.place]
        if order.seed is None:
            result = environments.take_step(environment, order.action)
        else:
            result = environments.start_episode(environment, order.seed), 0.0, False, False
        ale = environments.emulator(environment)
        return Outcome(*result, None if ale is None else ale.getRAM())


class Worker:
    """A Host of Atari games in another process, which works between `send` and `receive`."""

    def __init__(self, like: AtariGame) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _WORKER, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for us. The worker ends when its input does.
        )
        self.send(like.arguments)

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            self._process.stdin.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            self._process.stdin.flush()

    def receive(self) -> list[Outcome]:
        try:
            outcomes: list[Outcome] = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise OfflineReplayError(
                f"A process that ran emulators has ended, with status {self._process.wait()}. "
                "If it ran out of memory, use a smaller num_envs."
            ) from None
        return outcomes

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes, and waits
            pass


def serve() -> None:
    """The worker's side."""
    orders, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        host = Host(AtariGame(*pickle.load(orders)))
        while True:
            host.send(pickle.load(orders))
            replies.write(pickle.dumps(host.receive(), pickle.HIGHEST_PROTOCOL))
            replies.flush()
