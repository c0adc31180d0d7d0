"""Calls the Python function behind a verb."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def call_with(function: Callable[..., _Result], args: argparse.Namespace, **own: Any) -> _Result:
    """Each flag goes to the parameter of its name, unless `own` has a value for that."""
    names = inspect.signature(function).parameters
    return function(**{name: getattr(args, name) for name in names if name in args} | own)
