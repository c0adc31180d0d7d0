"""Every layout that we read, and the checkpoints and columns that file names show."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable

from offline_replay.errors import warn
from offline_replay.formats.layouts import d4rl, dopamine, flat, shards, slim_cql, standalone
from offline_replay.formats.layouts.layout import SUFFIX, CheckpointFiles, Layout
from offline_replay.formats.location import Location
from offline_replay.formats.rows import Header, RowReader
from offline_replay.system.arrays import Array

# Where a folder mixes them, the first wins.
LAYOUTS: list[Layout] = [
    module.LAYOUT for module in (dopamine, flat, shards, slim_cql, d4rl, standalone)
]
_UNFINISHED = re.compile(rf"\.unfinished_ckpt\.{SUFFIX}")


def open_rows(location: Location) -> RowReader:
    """The column in this file, read as the layout that its name belongs to says."""
    layout = next((layout for layout in LAYOUTS if layout.match(location.name)), LAYOUTS[0])
    return layout.open_rows(location)


def read_header(location: Location) -> Header:
    with open_rows(location) as reader:
        return reader.header


def read_array(location: Location) -> Array:
    with open_rows(location) as reader:
        return reader.read_all("Use a machine with more memory")


def suffix_of(name: str) -> int | None:
    """The suffix of a checkpoint's file, or None for any other name."""
    return next((int(match["suffix"]) for layout in LAYOUTS if (match := layout.match(name))), None)


def group_files(folder: Location, names: Iterable[str]) -> list[CheckpointFiles]:
    """The checkpoints among a folder's files, by suffix."""
    found: dict[Layout, dict[int, CheckpointFiles]] = defaultdict(dict)
    unfinished = set()
    for name in sorted(names):  # so "x.gz" wins over a half-gunzipped "x"
        if marker := _UNFINISHED.fullmatch(name):
            unfinished.add(int(marker["suffix"]))
        elif name.endswith(standalone.EXTENSION) and name[0] != "." and suffix_of(name) is None:
            warn(f"{folder / name} is left out. Give it a name such as checkpoint-0.replay again.")
        for layout in LAYOUTS:
            if match := layout.match(name):
                suffix, parts = int(match["suffix"]), match.groupdict()
                files = CheckpointFiles(folder, layout, suffix, {}, {})
                files = found[layout].setdefault(suffix, files)
                kind = files.records if parts.get("record") else files.columns
                kind[parts.get("record") or parts.get("column") or "observation"] = folder / name
    layouts = [layout for layout in LAYOUTS if layout in found]
    if not layouts:
        return []
    if layouts[1:]:
        warn(f"{folder} holds files of several layouts. Only the {layouts[0].name} ones are read.")
    by_suffix = found[layouts[0]]
    for suffix in sorted(unfinished & by_suffix.keys()):
        warn(f"{folder}: suffix {suffix} is left out, because its writer has not finished it.")
        del by_suffix[suffix]
    in_folder = frozenset(n for files in by_suffix.values() for n in files.columns | files.records)
    last = max(by_suffix, default=0)
    return [
        dataclasses.replace(
            files, in_folder=in_folder, previous=by_suffix.get(suffix - 1), is_last=suffix == last
        )
        for suffix, files in sorted(by_suffix.items())
    ]
