"""results.json: what a run scored after each iteration. Reading it needs no framework."""

from __future__ import annotations

import dataclasses
import os
import statistics
from pathlib import Path
from typing import Any

from offline_replay.errors import DatasetError, MissingFileError
from offline_replay.system.versions import Format

FORMAT = Format("offline_replay.results", 1)
FILE_NAME = "results.json"
_REMEDY = "Run the same train command again, which rewrites it from the last checkpoint"


@dataclasses.dataclass(frozen=True)
class Iteration:
    iteration: int
    updates: int  # since the start of the run
    eval_returns: list[float]  # game scores; empty if evaluation is off
    train_seconds: float = 0.0
    data_wait_seconds: float = 0.0  # the part of train_seconds spent waiting for batches
    eval_seconds: float = 0.0
    loss: float | None = None  # the iteration's mean, for agents that report it

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.eval_returns) if self.eval_returns else None


@dataclasses.dataclass(frozen=True)
class Results:
    game: str | None  # an ALE game or a Gymnasium id
    config: str  # a short label, as in "cql"
    seed: int | None
    num_iterations: int  # how many were asked for
    iterations: list[Iteration] = dataclasses.field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.iterations) >= self.num_iterations


def write_results(base_dir: str | os.PathLike[str], results: Results) -> None:
    FORMAT.write(Path(base_dir, FILE_NAME), dataclasses.asdict(results))


def read_results(run: str | os.PathLike[str]) -> Results:
    """Reads the results of a run, given its base_dir or the file itself."""
    path = Path(run) if Path(run).is_file() else Path(run, FILE_NAME)
    if not path.exists():
        raise MissingFileError(path, "it does not exist", "Name the --base_dir of a training run")
    fields = FORMAT.read(path, _REMEDY)
    try:
        return Results(
            game=fields["game"],
            config=str(fields["config"]),
            seed=fields["seed"],
            num_iterations=int(fields["num_iterations"]),
            iterations=[parse_iteration(entry) for entry in fields["iterations"]],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DatasetError(path, f"a field is missing or wrong ({error})", _REMEDY) from None


def parse_iteration(entry: dict[str, Any]) -> Iteration:
    """Fields that a later release adds are ignored."""
    known = {field.name for field in dataclasses.fields(Iteration)}
    fields = {name: entry[name] for name in known & set(entry)}
    fields["eval_returns"] = [float(score) for score in entry["eval_returns"]]
    return Iteration(**fields)
