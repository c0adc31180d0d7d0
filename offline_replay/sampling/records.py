"""Named tuples whose fields depend on the dataset, and that still pickle."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

Record = Any  # a named tuple of arrays


def make_record(kind: str, fields: Mapping[str, Any]) -> Record:
    return _record_type(kind, tuple(fields))(*fields.values())


@functools.cache
def _record_type(kind: str, names: tuple[str, ...]) -> Any:
    def reduce(record: Record) -> tuple[Any, ...]:
        return make_record, (kind, dict(zip(names, record, strict=True)))

    fields = collections.namedtuple(kind, names, rename=True)  # type: ignore[misc]
    return type(kind, (fields,), {"__slots__": (), "__reduce__": reduce})
