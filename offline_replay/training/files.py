"""The small files of a run: written whole or not at all, and read with their version checked."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from offline_replay.errors import DatasetError
from offline_replay.formats.writing.publishing import holding, write_durably

LOCK_NAME = ".train.lock"  # held by the process that trains in a folder


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    write_durably(partial, holding(f"{text}\n".encode()))
    os.replace(partial, path)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def read_versioned_json(path: Path, name: str, version: int, remedy: str) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DatasetError(path, f"it is not valid JSON ({error})", remedy) from None
    if not isinstance(fields, dict) or fields.get("format") != name:
        raise DatasetError(path, f"its format is not {name}", remedy)
    if fields.get("version") != version:
        raise DatasetError(
            path,
            f"it has format version {fields.get('version')!r}, "
            f"and this release reads version {version}",
            "Upgrade offline_replay",
        )
    return fields
