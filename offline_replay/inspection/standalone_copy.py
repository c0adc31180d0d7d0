"""Copies checkpoints into a folder of standalone files, and goes on with an unfinished copy."""

import dataclasses
import os
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from offline_replay.dataset.checkpoint import mapped_checkpoint, source_identity
from offline_replay.dataset.opening import Outline
from offline_replay.dataset.standalone import (
    WriteError,
    pack_standalone,
    standalone_path,
    standalone_suffixes,
)
from offline_replay.errors import DatasetError, NewerFormatError, UsageError, warn
from offline_replay.formats.layouts.layout import CheckpointFiles
from offline_replay.formats.layouts.registry import group_files
from offline_replay.formats.location import Location
from offline_replay.formats.writing.publishing import local_folder, require_outside
from offline_replay.inspection.prepacking import Packed
from offline_replay.storage.standalone_file import StandaloneFile
from offline_replay.system.all_cores import OnProgress

_ANOTHER = "Choose another --out_dir"


def checked_destination(
    out_dir: str, paths: Iterable[str], found: Sequence[CheckpointFiles]
) -> Path:
    """Refuses, before any work, a copy that would lie among its source or hide other data."""
    if not out_dir:
        raise UsageError("--out_dir is empty. Name a folder.")
    root = local_folder(out_dir)
    read = {files.folder for files in found} | set(map(Location.parse, paths))
    sources = {Path(location.path).resolve() for location in read if location.is_local}
    above_sources = {parent for source in sources for parent in source.parents}
    origins: dict[Path, Location] = {}
    for files in found:
        folder = run_folder(root, files)
        if (other := origins.setdefault(folder, files.folder)) != files.folder:
            raise UsageError(
                f"{other} and {files.folder} would both be copied to {folder}. "
                "Pack each into an --out_dir of its own."
            )
    require_outside(root, sources)
    for folder in origins:
        require_outside(folder, sources)
        if folder.resolve() in above_sources:
            raise DatasetError(folder, "the data that is being read lies in it", _ANOTHER)
        _require_alone(folder, root, origins.keys())
    return root


def run_folder(root: Path, files: CheckpointFiles) -> Path:
    """GAME/RUN, or whichever of the two is known. No name in the data leads out of `root`."""
    names = filter(None, (files.game, files.run))
    return root.joinpath(*(re.sub(r"^\.|[/\\\0]", "_", name) for name in names))


def copy_checkpoint(root: Path, files: CheckpointFiles, on_progress: OnProgress) -> Packed:
    if files.lacks_frames_of_its_own():
        raise files.missing("observation")
    folder = run_folder(root, files)
    path = standalone_path(folder, files.suffix)
    is_new = not (os.path.lexists(path) and _is_finished(path, files))
    if is_new:
        pack_standalone(files, folder, on_progress)
    copy = StandaloneFile(Location.parse(path))
    checkpoint = mapped_checkpoint(files, copy, "packed")
    outline = Outline.of(checkpoint)
    if checkpoint.frames is None:
        notes = (*outline.assumptions, "the frames are absent, so the copy has none")
        outline = dataclasses.replace(outline, assumptions=notes)
    frame_bytes = checkpoint.frames.header.nbytes if checkpoint.frames else 0
    return Packed(outline, frame_bytes, files.stored_bytes(), len(copy.content), is_new)


def _is_finished(path: Path, files: CheckpointFiles) -> bool:
    """A damaged copy of these files is made again. Other data is never overwritten."""
    identity = source_identity(files)
    try:
        copy = StandaloneFile(Location.parse(path))
        if copy.description.identity != identity:
            raise WriteError(path, f"it holds other data than {files}", f"{_ANOTHER}, or delete it")
        copy.check()
    except (NewerFormatError, WriteError):
        raise
    except DatasetError as error:
        warn(f"{path}: {error.cause}. Packing it again.")
        return False
    return True


def _require_alone(folder: Path, root: Path, planned: Container[Path]) -> None:
    """Readers take a folder's own checkpoints, of one layout, and then look no deeper."""
    for above in folder.parents[: len(folder.parts) - len(root.parts)]:
        if above in planned or standalone_suffixes(above):
            cause = f"the checkpoints in {above} would hide it from readers"
            raise DatasetError(folder, cause, "Pack each into an --out_dir of its own")
    if folder.is_dir():
        location = Location.parse(folder)
        names = location.list()
        logs = group_files(location, names)
        if "replay_logs" in names or (logs and not logs[0].layout.is_standalone):
            raise DatasetError(folder, "it holds replay logs already", _ANOTHER)
