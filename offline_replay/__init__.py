"""Exact, small and fast offline reinforcement learning on Dopamine replay logs.

Names load on first use, so importing this package imports no framework.
"""

import importlib
from typing import Any

_HOMES = {
    "Dataset": "sampling.dataset",
    "DatasetError": "errors",
    "DatasetWarning": "errors",
    "FixedReplayBuffer": "adapters.dopamine.fixed_replay_buffer",
    "FixedReplayRunner": "training.runner",
    "OfflineReplayError": "errors",
    "PrioritizedFixedReplayBuffer": "adapters.dopamine.prioritized_buffer",
    "ReplayWriter": "formats.writing.writer",
    "TorchDataset": "adapters.torch_dataset",
    "WrappedFixedReplayBuffer": "adapters.dopamine.wrapped_buffer",
    "export": "convert.export",
    "fill_replay_buffer": "adapters.dopamine.filling",
    "import_atari_head": "convert.atari_head.importing",
    "import_minari": "convert.minari_reading",
    "import_rlds": "convert.rlds",
    "open_dataset": "sampling.dataset",
    "record": "training.recording",
    "tf_dataset": "adapters.tf_data",
    "train": "training.experiment",
}

__all__ = [
    "Dataset",
    "DatasetError",
    "DatasetWarning",
    "FixedReplayBuffer",
    "FixedReplayRunner",
    "OfflineReplayError",
    "PrioritizedFixedReplayBuffer",
    "ReplayWriter",
    "TorchDataset",
    "WrappedFixedReplayBuffer",
    "export",
    "fill_replay_buffer",
    "import_atari_head",
    "import_minari",
    "import_rlds",
    "open_dataset",
    "record",
    "tf_dataset",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
