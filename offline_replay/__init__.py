"""Exact, small and fast offline reinforcement learning on Dopamine replay logs.

Names load on first use, so importing this package imports no framework.
"""

import importlib
from typing import Any

_HOMES = {
    "Dataset": "sampling.queries",
    "DatasetError": "errors",
    "DatasetWarning": "errors",
    "FixedReplayBuffer": "adapters.fixed_replay_buffer",
    "OfflineReplayError": "errors",
    "PrioritizedFixedReplayBuffer": "adapters.prioritized_buffer",
    "ReplayWriter": "formats.writer",
    "TorchDataset": "adapters.torch_dataset",
    "import_atari_head": "formats.atari_head.importing",
    "import_minari": "formats.minari_reading",
    "import_rlds": "formats.rlds",
    "open_dataset": "sampling.queries",
    "tf_dataset": "adapters.tf_data",
}

__all__ = [
    "Dataset",
    "DatasetError",
    "DatasetWarning",
    "FixedReplayBuffer",
    "OfflineReplayError",
    "PrioritizedFixedReplayBuffer",
    "ReplayWriter",
    "TorchDataset",
    "import_atari_head",
    "import_minari",
    "import_rlds",
    "open_dataset",
    "tf_dataset",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
