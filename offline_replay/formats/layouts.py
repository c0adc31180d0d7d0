"""Which files make up a checkpoint, in each layout that people keep."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections import defaultdict
from collections.abc import Iterable

from offline_replay.errors import MissingFileError, warn
from offline_replay.formats.location import Location

CORE_COLUMNS = ("observation", "action", "reward", "terminal")


class Layout(enum.Enum):
    DOPAMINE = "dopamine"
    FLAT = "flat"
    SHARDS = "shards"


_ENDING = r"(?:\.npy)?(?:\.gz)?"
_SUFFIX = r"(?P<suffix>[0-9]{1,18})"
_BOOKKEEPING = "add_count|invalid_range|episode_end_indices"
# Other files, such as a prioritized buffer's pickled sum_tree, are never opened.
_PATTERNS = [
    (Layout.DOPAMINE, re.compile(rf"\$store\$_(?P<column>.+)_ckpt\.{_SUFFIX}{_ENDING}")),
    (Layout.DOPAMINE, re.compile(rf"(?P<record>{_BOOKKEEPING})_ckpt\.{_SUFFIX}{_ENDING}")),
    (Layout.DOPAMINE, re.compile(rf"(?P<record>metadata)_ckpt\.{_SUFFIX}\.json")),
    (Layout.FLAT, re.compile(rf"(?P<column>{'|'.join(CORE_COLUMNS)})_{_SUFFIX}{_ENDING}")),
    (Layout.SHARDS, re.compile(rf"(?P<column>obs|action|reward|terminal)-{_SUFFIX}{_ENDING}")),
    (Layout.SHARDS, re.compile(rf"(?P<record>metadata)-{_SUFFIX}\.json")),
]
_UNFINISHED = re.compile(rf"\.unfinished_ckpt\.{_SUFFIX}")


@dataclasses.dataclass(frozen=True)
class CheckpointFiles:
    """One suffix or shard, as far as file names tell. Nothing has been opened yet."""

    folder: Location
    layout: Layout
    suffix: int
    columns: dict[str, Location]
    records: dict[str, Location]  # add_count, invalid_range, episode_end_indices, metadata
    in_folder: frozenset[str] = frozenset()  # the columns and records that any suffix has
    previous: CheckpointFiles | None = dataclasses.field(default=None, repr=False, compare=False)
    game: str | None = None
    run: str | None = None

    def __str__(self) -> str:
        return f"{self.folder} (suffix {self.suffix})"

    def expected(self, name: str) -> Location:
        """Where a column or record is, or would be."""
        if found := self.columns.get(name) or self.records.get(name):
            return found
        if self.layout is Layout.FLAT:
            return self.folder / f"{name}_{self.suffix}.gz"
        if self.layout is Layout.SHARDS:
            stem = "obs-{}.npy.gz" if name == "observation" else name + "-{}.npy"
            return self.folder / stem.format(self.suffix)
        return self.folder / dopamine_file_name(name, self.suffix)

    def missing(self, name: str) -> MissingFileError:
        return missing_file(self.expected(name), name)

    def absent(self) -> list[str]:
        """People drop files on purpose, but then from every suffix, and in whole groups."""
        needed = {"action"} | (self.in_folder - {"observation", "invalid_range", "metadata"})
        if self.layout is Layout.DOPAMINE and needed & {"reward", "terminal"}:
            needed |= {"reward", "terminal"}
        if "invalid_range" in self.in_folder:
            needed.add("add_count")
        return sorted(needed - self.columns.keys() - self.records.keys())


def missing_file(location: Location, name: str) -> MissingFileError:
    remedy = "Copy or download it, or leave its suffix out"
    so = ", so the frames are absent" if name == "observation" else ""
    return MissingFileError(location, f"the {name} file is missing{so}", remedy)


def dopamine_file_name(name: str, suffix: int | str) -> str:
    prefix = "" if re.fullmatch(_BOOKKEEPING, name) else "$store$_"
    return f"{prefix}{name}_ckpt.{suffix}.gz"


def suffix_of(name: str) -> int | None:
    """The suffix of a checkpoint's file, or None for any other name."""
    matches = (pattern.fullmatch(name) for _, pattern in _PATTERNS)
    return next((int(match["suffix"]) for match in matches if match), None)


def group_files(folder: Location, names: Iterable[str]) -> list[CheckpointFiles]:
    """The checkpoints among a folder's files, by suffix."""
    found: dict[Layout, dict[int, CheckpointFiles]] = defaultdict(dict)
    unfinished = set()
    for name in sorted(names):  # so "x.gz" wins over a half-gunzipped "x"
        if marker := _UNFINISHED.fullmatch(name):
            unfinished.add(int(marker["suffix"]))
        for layout, pattern in _PATTERNS:
            if match := pattern.fullmatch(name):
                suffix, parts = int(match["suffix"]), match.groupdict()
                files = CheckpointFiles(folder, layout, suffix, {}, {})
                files = found[layout].setdefault(suffix, files)
                if column := parts.get("column"):
                    is_frames = layout is Layout.SHARDS and column == "obs"
                    files.columns["observation" if is_frames else column] = folder / name
                else:
                    files.records[parts["record"]] = folder / name
    layouts = [layout for layout in Layout if layout in found]
    if not layouts:
        return []
    if layouts[1:]:
        warn(f"{folder} holds files of several layouts. Only the {layouts[0].value} ones are read.")
    by_suffix = found[layouts[0]]
    for suffix in sorted(unfinished & by_suffix.keys()):
        warn(f"{folder}: suffix {suffix} is left out, because its writer has not finished it.")
        del by_suffix[suffix]
    in_folder = frozenset(n for files in by_suffix.values() for n in files.columns | files.records)
    return [
        dataclasses.replace(files, in_folder=in_folder, previous=by_suffix.get(suffix - 1))
        for suffix, files in sorted(by_suffix.items())
    ]
