"""Settles each column's shape and dtype from the first step, and holds later steps to them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from offline_replay.errors import UsageError

LARGEST_REWARD = float(np.finfo(np.float32).max)
_NUMBER_KINDS = "biuf"
_WHOLE = (int, np.integer)
_REAL = (float, np.floating, int, np.integer)


def as_numbers(name: str, value: object) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"{name} is not a regular array of numbers ({error}).") from None
    if array.dtype.kind not in _NUMBER_KINDS:
        raise UsageError(
            f"{name} must be a number or an array of numbers, not {type(value).__name__} "
            f"of dtype {array.dtype}. Give each part of a dict or a tuple its own column."
        )
    if name == "reward" and not (np.abs(array.astype(np.float64)) <= LARGEST_REWARD).all():
        raise UsageError(f"Rewards must be finite, unlike {array}.")
    return array


def column_dtype(name: str, first: NDArray[Any], chosen: DTypeLike | None) -> np.dtype[Any]:
    """Dopamine's dtype where it has one, and otherwise that of the first value."""
    if not re.fullmatch(r"[A-Za-z0-9_]+", name):
        raise UsageError(f"A column's name holds letters, digits and _ only, unlike {name!r}.")
    if chosen is not None:
        return np.dtype(chosen)
    if name == "reward":
        return np.dtype(np.float32)
    if name == "terminal":
        return np.dtype(np.uint8)
    if name == "action" and first.dtype.kind != "f":
        return np.dtype(np.int32)
    return first.dtype


def require_fit(
    name: str, values: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    """Refuses values of another shape, or that `dtype` would change by more than rounding."""
    if values.shape != shape:
        raise UsageError(f"{name} has shape {values.shape}, where {shape} is expected.")
    if dtype.kind == "f" or values.dtype == dtype:
        return
    with np.errstate(invalid="ignore"):
        exact = np.array_equal(values.astype(dtype), values)
    if not exact:
        raise UsageError(
            f"{name} has a {values.dtype} value that its column's {dtype} cannot hold. "
            f"Choose a wider type, as in dtypes={{{name!r}: 'float32'}}."
        )


def quick_test(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[Any], bool]:
    """A test that passes the usual values of a column, and none that the full checks refuse.

    The full checks cost a step more than compressing its frame does.
    """
    if shape and name != "reward":
        return lambda v: type(v) is np.ndarray and v.shape == shape and v.dtype == dtype
    if not shape and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lambda v: isinstance(v, _WHOLE) and low <= int(v) <= high
    if not shape and dtype.kind == "f":
        return lambda v: isinstance(v, _REAL) and abs(float(v)) <= LARGEST_REWARD
    return lambda v: False
