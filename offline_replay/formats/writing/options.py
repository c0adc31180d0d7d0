"""Checks the options that the writer, the importers and export share, before any work."""

import json
import operator
from typing import Any

from offline_replay.errors import UsageError

_RANGES = {
    "stack_size": (1, 1024),
    "rows_per_suffix": (1, 2**62),
    "first_suffix": (0, 10**17),  # Readers take 18 digits.
    "num_actions": (1, 2**62),
    "shards": (1, 2**62),
    "frame_skip": (1, 1_000_000),
    "workers": (1, 4096),
}


def check_options(**options: Any) -> None:
    """None passes. An option with a range is a whole number in it, and any other is text."""
    for name, value in options.items():
        if value is None:
            continue
        if name in _RANGES:
            low, high = _RANGES[name]
            if not (_is_whole(value) and low <= value <= high):
                raise UsageError(
                    f"{name} must be a whole number of at least {low} and at most {high:,}, "
                    f"not {value!r:.80}."
                )
        elif not isinstance(value, str):
            raise UsageError(f"{name} must be a string, not {value!r:.80}.")


def given(name: str, value: Any) -> Any:
    """For an option that has no meaning for None."""
    if value is None:
        raise UsageError(f"{name} cannot be None. Leave it out to get the default.")
    return value


def checked_settings(settings: Any) -> dict[str, Any]:
    try:
        copy = dict(settings or {})
        json.dumps(copy)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"settings must be a dict that is fit for JSON: {error}.") from None
    return copy


def _is_whole(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)
