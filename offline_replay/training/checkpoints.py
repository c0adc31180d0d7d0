"""Training checkpoints: BASE_DIR/checkpoints/ITERATION/, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.errors import DatasetError, MissingFileError, explaining
from offline_replay.play.environments import Task
from offline_replay.system.atomic import flush_to_disk
from offline_replay.system.versions import Format
from offline_replay.training.results import Iteration, parse_iteration

FORMAT = Format("offline_replay.training_checkpoint", 1)
LOCK_NAME = ".train.lock"  # held by the process that trains in a folder
_RECORD, _ARRAYS, _BUNDLE = "checkpoint.json", "agent.npz", "bundle.pickle"
_REMEDY = "Delete this checkpoint's folder, and the one before it is used"


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a run is. It is enough to build the agent again without the data."""

    agent: str  # its class, and its objective if it has one
    task: Task | None
    rom: str | None
    seed: int
    data: str  # the dataset's fingerprint
    num_actions: int
    observation_shape: tuple[int, ...]
    observation_dtype: str
    max_steps_per_episode: int | None
    gin_config: str


@dataclasses.dataclass(frozen=True)
class TrainingCheckpoint:
    folder: Path
    setup: Setup
    iterations: list[Iteration]  # the last is this checkpoint's own

    @property
    def iteration(self) -> int:
        return self.iterations[-1].iteration


def saved_iterations(base_dir: Path) -> list[int]:
    return sorted(int(path.name) for path in _numbered_folders(base_dir) if _is_ours(path))


def require_no_other_checkpoints(base_dir: Path) -> None:
    """Dopamine's runner also writes in checkpoints/, and numbers folders there as we do."""
    others = [p for p in _numbered_folders(base_dir) if not _is_ours(p) and any(p.iterdir())]
    if others or any(base_dir.glob("checkpoints/sentinel_checkpoint_complete.*")):
        raise DatasetError(
            base_dir,
            "it holds the checkpoints of another program, such as Dopamine's own runner",
            "Choose another --base_dir. A stock agent can start from Dopamine's checkpoints "
            "with --init_checkpoint_dir",
        )


def _numbered_folders(base_dir: Path) -> list[Path]:
    return [p for p in base_dir.glob("checkpoints/*") if p.name.isdecimal() and p.is_dir()]


def _is_ours(folder: Path) -> bool:
    """One file is enough, so that a damaged checkpoint is reported and not passed over."""
    return any((folder / name).exists() for name in (_RECORD, _ARRAYS, _BUNDLE))


def find_checkpoint(path: Path, iteration: int | None = None) -> TrainingCheckpoint:
    """`path` is a base_dir, its checkpoints folder, or one checkpoint. The default is the last."""
    path = path.expanduser().absolute()
    if (path / _RECORD).is_file() and iteration is None:
        return read_checkpoint(path)
    base_dir = path.parent if path.name == "checkpoints" else path
    saved = saved_iterations(base_dir)
    if not saved:
        remedy = "Name the --base_dir of a run that has finished an iteration"
        raise MissingFileError(path, "it holds no training checkpoint", remedy)
    if iteration is not None and iteration not in saved:
        cause = f"it has no checkpoint of iteration {iteration}"
        raise MissingFileError(path, cause, f"Choose from {saved}")
    chosen = saved[-1] if iteration is None else iteration
    return read_checkpoint(base_dir / "checkpoints" / str(chosen))


def read_checkpoint(folder: Path) -> TrainingCheckpoint:
    with _readable(folder / _RECORD):
        fields = FORMAT.read(folder / _RECORD, _REMEDY)
        setup = {field.name: fields[field.name] for field in dataclasses.fields(Setup)}
        setup["task"] = setup["task"] and Task(**setup["task"])
        setup["observation_shape"] = tuple(setup["observation_shape"])
        return TrainingCheckpoint(
            folder, Setup(**setup), list(map(parse_iteration, fields["iterations"]))
        )


def write_checkpoint(
    base_dir: Path, agent: Any, setup: Setup, iterations: list[Iteration], keep: int | None
) -> None:
    root, number = base_dir / "checkpoints", iterations[-1].iteration
    scratch = root / ".scratch"  # Whatever a kill leaves here is never read.
    shutil.rmtree(scratch, ignore_errors=True)
    partial = scratch / str(number)
    partial.mkdir(parents=True)
    if hasattr(agent, "get_arrays"):
        np.savez(partial / _ARRAYS, **agent.get_arrays())
        agent._replay.save(str(partial), number)
    else:  # A stock agent, or its subclass, may put anything in its bundle.
        bundle = agent.bundle_and_checkpoint(str(partial), number)
        (partial / _BUNDLE).write_bytes(pickle.dumps((bundle, getattr(agent, "_rng", None))))
    history = [dataclasses.asdict(entry) for entry in iterations]
    FORMAT.write(partial / _RECORD, {**dataclasses.asdict(setup), "iterations": history})
    for file in filter(Path.is_file, partial.rglob("*")):
        flush_to_disk(file)
    partial.rename(root / str(number))
    for old in saved_iterations(base_dir)[:-keep] if keep else ():
        (root / str(old)).rename(scratch / str(old))
    shutil.rmtree(scratch)


def resume_agent(agent: Any, checkpoint: TrainingCheckpoint) -> None:
    """Restores everything, the position of the sampler included."""
    folder, number = checkpoint.folder, checkpoint.iteration
    if hasattr(agent, "get_arrays"):
        agent.set_arrays(_read_arrays(folder), folder)
        with _readable(folder):
            agent._replay.load(str(folder), number)
    elif (random_key := _unbundle(agent, checkpoint)) is not None:
        agent._rng = random_key


def load_weights(agent: Any, checkpoint: TrainingCheckpoint) -> None:
    if hasattr(agent, "get_arrays") != (checkpoint.folder / _ARRAYS).exists():
        cause = f"it holds no weights for a {type(agent).__name__}"
        raise DatasetError(checkpoint.folder, cause, "Use a checkpoint of the same agent")
    if hasattr(agent, "get_arrays"):
        agent.set_arrays(_read_arrays(checkpoint.folder), checkpoint.folder, weights_only=True)
    else:
        with _only_the_learner(agent):
            _unbundle(agent, checkpoint)


def start_from(agent: Any, path: Path) -> None:
    """Takes the weights of a run of ours or, for a stock agent, of one of Dopamine's own."""
    from dopamine.discrete_domains import checkpointer

    folder = str(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    number = checkpointer.get_latest_checkpoint_number(folder)
    if number < 0:
        load_weights(agent, find_checkpoint(path))
    elif hasattr(agent, "get_arrays"):
        raise DatasetError(path, "it is a stock agent's", "Train with a config from configs/stock")
    else:
        with _only_the_learner(agent):
            bundle = pickle.loads(Path(folder, f"ckpt.{number}").read_bytes())
            agent.unbundle(folder, number, bundle)
    agent.training_steps = 0


def _read_arrays(folder: Path) -> dict[str, Any]:
    with _readable(folder / _ARRAYS), np.load(folder / _ARRAYS, allow_pickle=False) as arrays:
        return dict(arrays)


def _unbundle(agent: Any, checkpoint: TrainingCheckpoint) -> Any:
    with _readable(checkpoint.folder):
        bundle, random_key = pickle.loads((checkpoint.folder / _BUNDLE).read_bytes())
        if not agent.unbundle(str(checkpoint.folder), checkpoint.iteration, bundle):
            raise DatasetError(checkpoint.folder, "the agent cannot restore it", _REMEDY)
    return random_key


@contextlib.contextmanager
def _only_the_learner(agent: Any) -> Iterator[None]:
    """A stock agent's unbundle also loads its buffer and the frames that it last saw."""
    agent._replay.load, state = lambda *args: None, agent.state
    try:
        yield
    finally:
        del agent._replay.load
        agent.state = state


def _readable(path: Path) -> contextlib.AbstractContextManager[None]:
    # A damaged pickle can raise anything, and TensorFlow's errors share no base with the rest.
    return explaining(path, "it cannot be loaded", _REMEDY)
