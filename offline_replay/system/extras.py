"""Optional dependencies."""

import importlib
from types import ModuleType

from offline_replay.errors import MissingExtraError


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'In your clone of offline_replay, run: pip install ".[{extra}]"'
        ) from error
