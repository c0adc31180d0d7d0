"""Finds a JAX agent's newest checkpoint, and imports its buffer as one suffix."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offline_replay.datasets import driver, output_folder
from offline_replay.datasets.jax_buffer.checkpoint_file import CheckpointFile
from offline_replay.datasets.jax_buffer.unstacking import Unstacker
from offline_replay.datasets.suffix_writing import Imported
from offline_replay.errors import DatasetError, MissingFileError, UsageError, explaining, warn
from offline_replay.storage.formats.writing import publishing
from offline_replay.storage.formats.writing.options import check_options
from offline_replay.system.progress import progress_bar

SOURCE = "JAX agent's checkpoint"
_FILE = "checkpoint.msgpack"


def import_jax(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    game: str | None = None,
    stack_size: int | None = None,
    format: str = "dopamine",
) -> driver.ImportReport:
    """Writes the replay buffer in a stock JAX agent's checkpoint as one suffix.

    Dopamine does not store an episode's last step, so that is missing, and a warning counts
    those steps. A buffer of n-step rewards is refused. Nothing in the file is unpickled.

    Args:
        source: A run's base_dir or its checkpoints, for the newest, or one checkpoint's folder.
        out_dir: The logs go in its folder replay_logs. A second call reuses a finished import.
        game: The Atari game, which the checkpoint does not tell.
        stack_size: The stack that episodes are padded for. The default is the agent's.
        format: "dopamine" for replay logs, or "packed" for packed files in `out_dir` itself.

    Returns:
        The folder that was written, and its counts of suffixes, steps and episodes.

    Raises:
        UsageError: An argument is not valid.
        DatasetError: The source is missing or damaged, or `out_dir` holds other data.

    Example:
        import_jax("runs/online_dqn/checkpoints", "data/Pong/1", game="Pong")
    """
    check_options(game=game, stack_size=stack_size)
    folder = output_folder.logs_folder(out_dir, source, format)
    path = _newest_file(source)
    recipe = {"content": driver.digest_of([path]), "game": game, "stack_size": stack_size}
    with driver.open_output(path, folder, format, SOURCE, recipe) as output:
        if 0 in output.earlier:
            output.reuse(0)
        else:
            _import_buffer(path, output, game, stack_size)
        report = output.report()
    _warn_of_losses(path, output.finished[0])
    return report


def _import_buffer(
    path: Path, output: driver.Output, game: str | None, stack_size: int | None
) -> None:
    with path.open("rb") as stream, progress_bar("Importing", path.stat().st_size, "B") as bar:
        file = CheckpointFile(path, stream)
        transitions = file.transitions()
        first = next(transitions, None)
        if first is None or not first.state.ndim:
            raise DatasetError(path, "its buffer holds no states", "Name a later checkpoint")
        settings = {"overwritten": file.overwritten}
        unstacker = Unstacker(file, first)

        def steps() -> Iterator[Imported]:
            for item in unstacker.steps(itertools.chain([first], transitions)):
                yield item
                bar.update(file.bytes_read - bar.n)
            settings.update(unstacker.counts)

        stack_size = stack_size or first.state.shape[-1]
        with explaining(path, "it cannot be stored", "Copy it again", UsageError):
            output.write_suffix(0, steps(), settings=settings, stack_size=stack_size, game=game)


def _warn_of_losses(path: Path, counts: dict[str, Any]) -> None:
    losses = []
    ended = counts["terminals"] + counts["timeouts"]
    if ended:
        losses.append(
            f"Dopamine did not store the action and reward of an episode's last step. So {ended:,} "
            f"episodes ({counts['terminals']:,} terminated, {counts['timeouts']:,} timed out) end "
            "one step early, and their returns lack that reward."
        )
    if counts["repeats"]:
        losses.append(f"{counts['repeats']:,} repeats of a terminal transition are left out.")
    if counts["overwritten"]:
        losses.append(f"The oldest {counts['overwritten']:,} transitions had left the buffer.")
    if losses:
        warn(f"{path}: {' '.join(losses)}")


def _newest_file(source: str | os.PathLike[str]) -> Path:
    if "://" in str(source):
        raise UsageError("The source is a URL. Copy the checkpoint to a local folder first.")
    path = publishing.as_path("source", source).absolute()
    numbered = [
        file
        for parent in (path, path / "checkpoints")
        for file in parent.glob(f"*/replay/{_FILE}")
        if file.parts[-3].isdecimal()  # Orbax gives an unfinished one a longer name.
    ]
    numbered.sort(key=lambda file: int(file.parts[-3]), reverse=True)
    for file in (path, path / _FILE, path / "replay" / _FILE, *numbered):
        if file.is_file():
            return file
    remedy = "Name the checkpoints folder of a JAX agent of Dopamine 4.1"
    raise MissingFileError(path, f"it holds no N/replay/{_FILE}", remedy)
