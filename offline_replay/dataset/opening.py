"""Opens many checkpoints: progress, skipping bad ones, and warnings about the whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from offline_replay.dataset.checkpoint import Checkpoint, open_checkpoint
from offline_replay.errors import DatasetError, warn
from offline_replay.formats.file_choice import format_suffixes
from offline_replay.formats.layouts import CheckpointFiles
from offline_replay.formats.location import Location
from offline_replay.formats.npy import NpyReader
from offline_replay.progress import progress_bar
from offline_replay.storage.cache import pack_all
from offline_replay.storage.frames import check_storage


def open_checkpoints(
    found: Sequence[CheckpointFiles], storage: str, skip_bad: bool
) -> list[Checkpoint]:
    check_storage(storage)
    checkpoints = []
    with progress_bar("Opening checkpoints", len(found), "file") as bar:
        for files in found:
            try:
                if skip_bad and "observation" in files.in_folder - files.columns.keys():
                    raise files.missing("observation")
                checkpoints.append(open_checkpoint(files, storage))
            except DatasetError as error:
                if not skip_bad:
                    raise
                _skip(files, error)
            bar.update()
    if skip_bad:
        checkpoints = _with_sound_frames(checkpoints, storage)
    if not checkpoints:
        remedy = "Run `offline-replay verify` on it, and copy the files that it names again"
        raise DatasetError(found[0].folder, "every checkpoint is bad", remedy)
    for message in [*assumptions(checkpoints), *overlaps(checkpoints)]:
        warn(message)
    return checkpoints


def assumptions(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """One message for all that had to be assumed, if anything had."""
    notes = dict.fromkeys(note for checkpoint in checkpoints for note in checkpoint.assumptions)
    folder = next((c.folder for c in checkpoints if c.assumptions), None)
    return [f"{folder}: {'; '.join(notes)}."] if notes else []


def overlaps(checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    """One message for each folder whose checkpoints hold the same steps more than once."""
    for folder, group in itertools.groupby(checkpoints, lambda checkpoint: checkpoint.folder):
        shared = {(a.suffix, b.suffix): _shared_rows(a, b) for a, b in itertools.pairwise(group)}
        if suffixes := {suffix for pair, rows in shared.items() if rows for suffix in pair}:
            yield (
                f"{folder}: suffixes {format_suffixes(suffixes)} overlap, as one agent's ordinary "
                f"checkpoints do, so {sum(shared.values()):,} rows count more than once. "
                f"To avoid that, use only the last: suffixes={max(suffixes)}."
            )


def _shared_rows(earlier: Checkpoint, later: Checkpoint) -> int:
    a, b = earlier.ring, later.ring
    if later.is_ours or later.assumptions or a.rows != b.rows or b.add_count < a.add_count:
        return 0
    shared = max(0, a.add_count - (b.add_count - b.filled))
    # Separate buffers that were each saved once have such counts too, but other actions.
    slots = b.slot(np.arange(min(shared, 10_000)))
    same = np.array_equal(earlier.columns["action"][slots], later.columns["action"][slots])
    return shared if same else 0


def _with_sound_frames(checkpoints: list[Checkpoint], storage: str) -> list[Checkpoint]:
    """Reads all frames now: leaving a checkpoint out later would renumber the rows."""
    sources = [checkpoint.frames.source for checkpoint in checkpoints if checkpoint.frames]
    results = pack_all(sources, keep_going=True) if storage == "packed" else map(_fault, sources)
    errors = {s: e for s, e in zip(sources, results, strict=True) if isinstance(e, DatasetError)}
    sound = []
    for checkpoint in checkpoints:
        if checkpoint.frames and checkpoint.frames.source in errors:
            _skip(checkpoint.files, errors[checkpoint.frames.source])
        else:
            sound.append(checkpoint)
    return sound


def _fault(source: Location) -> DatasetError | None:
    try:
        with NpyReader(source) as reader:
            for _ in reader.chunks(f"Checking {source.name}"):
                pass
    except DatasetError as error:
        return error
    return None


def _skip(files: CheckpointFiles, error: DatasetError) -> None:
    warn(f"Skipping suffix {files.suffix} of {files.folder}. {error.path}: {error.cause}.")
