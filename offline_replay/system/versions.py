"""Our JSON formats, each of which says its name and its version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from offline_replay.errors import DatasetError, NewerFormatError
from offline_replay.system.atomic import write_text


class Format(NamedTuple):
    """`version` is the one that we write. Every earlier one is read too."""

    name: str
    version: int

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_text(path, json.dumps(self.stamp(fields), indent=1))

    def read(self, path: Path, remedy: str) -> dict[str, Any]:
        return self.parse(path.read_bytes(), path, remedy)

    def parse(self, text: bytes | str, path: object, remedy: str) -> dict[str, Any]:
        """The fields, `format` and `version` among them. `remedy` is for a damaged file."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DatasetError(path, f"it is not valid JSON ({error})", remedy) from None
        if not isinstance(fields, dict) or fields.get("format") != self.name:
            raise DatasetError(path, f"its format is not {self.name}", remedy)
        if (found := fields.get("version")) not in range(1, self.version + 1):
            cause = f"it has format version {found!r}, and this release reads up to {self.version}"
            raise NewerFormatError(path, cause, "Upgrade offline_replay")
        return fields
