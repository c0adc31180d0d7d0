"""Dopamine's buffer, from wherever the installed release keeps it."""

import importlib
import importlib.util
from typing import Any

_PACKAGE = "dopamine.tf" if importlib.util.find_spec("dopamine.tf") else "dopamine"  # 4.1, 4.0
circular_replay_buffer: Any = importlib.import_module(
    f"{_PACKAGE}.replay_memory.circular_replay_buffer"
)
OutOfGraphReplayBuffer: Any = circular_replay_buffer.OutOfGraphReplayBuffer
ReplayElement: Any = circular_replay_buffer.ReplayElement


def not_found(message: object) -> Exception:
    """What Dopamine raises for a missing checkpoint, and its agents take as "start again"."""
    error: Exception = circular_replay_buffer.tf.errors.NotFoundError(None, None, str(message))
    return error
