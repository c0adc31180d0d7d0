"""`train`: a run's settings from Python's keywords or from gin, and then the run."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np

from offline_replay.errors import UsageError, require_one_of
from offline_replay.training.config.gin_files import (
    AGENT_NAMES,
    correct_known_misspelling,
    plain_errors,
    require_gin_files,
)
from offline_replay.training.dopamine_side import dopamine_side, parse_loading_dopamine_if_needed
from offline_replay.training.runs import keywords
from offline_replay.training.runs.results import Results
from offline_replay.training.runs.setting_checks import check_base_dir, check_settings
from offline_replay.training.runs.settings import Settings

_Parameters = ParamSpec("_Parameters")
_GinFiles = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_UNSET = dict.fromkeys(field.name for field in dataclasses.fields(Settings))
_shared_bindings: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar(
    "shared_bindings", default=()
)


@dataclasses.dataclass(frozen=True)
class _Arguments(Settings):
    """Tells type checkers all that `train` takes."""

    base_dir: str | os.PathLike[str]
    gin_files: _GinFiles = ()
    gin_bindings: Sequence[str] = ()
    _: dataclasses.KW_ONLY
    agent_name: str | None = None
    agent: Any = None
    create_agent_fn: Any = None


def _with_settings_as_keywords(
    arguments: Callable[_Parameters, object],
) -> Callable[[Callable[..., Results]], Callable[_Parameters, Results]]:
    """A decorator that shows each setting in a function's signature and in its help.

    Args:
        arguments: Only type checkers read it, as the function's signature.
    """

    def decorate(function: Callable[..., Results]) -> Callable[_Parameters, Results]:
        keywords.add_keywords(function, _UNSET)
        function.__doc__ = keywords.with_keywords_help(function.__doc__, _UNSET)
        return function

    return decorate


@_with_settings_as_keywords(_Arguments)
def train(
    base_dir: str | os.PathLike[str],
    gin_files: _GinFiles = (),
    gin_bindings: Sequence[str] = (),
    *,
    agent_name: str | None = None,
    agent: Any = None,
    create_agent_fn: Any = None,
    **settings: Any,
) -> Results:
    """Runs or resumes an experiment. Give it an `objective`, gin files, or both.

    Keywords override gin, and one that is None is left to gin or to its default. A setting that
    the run would not read is refused, and so is one that differs from that of the run which the
    folder holds. The process's own gin configuration is left as it is.

    Args:
        base_dir: Where the run is written, or resumed from.
        gin_files: Paths, or shipped configs such as "cql". A later one overrides an earlier one.
        gin_bindings: Lines of gin, which override the files.
        agent_name: A baseline, by our name or by batch_rl's.
        agent, create_agent_fn: The class of a Dopamine agent, or a factory as for its Runner.

    Example:
        results = train("runs/cql", objective=CQL(alpha=4), replay_dir="data/Breakout/1")
        print(results.iterations[-1].mean_return)
    """
    unknown = settings.keys() - _UNSET.keys()
    if unknown:
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    given = {name: plain_value(value) for name, value in settings.items() if value is not None}
    if agent is not None:
        given["agent"] = agent
    if create_agent_fn is not None:
        given["create_agent_fn"] = create_agent_fn

    # All of this comes before the slow imports.
    check_base_dir(base_dir)
    check_settings(given | {"agent_name": agent_name})
    files = [correct_known_misspelling(name) for name in as_texts("gin_files", gin_files)]
    bindings = as_texts("gin_bindings", gin_bindings)
    if agent_name is not None:
        require_one_of("agent_name", agent_name, AGENT_NAMES)
    require_gin_files(files)
    return _run(base_dir, files, bindings, agent_name, given)


@contextlib.contextmanager
def shared_bindings(bindings: Sequence[str]) -> Iterator[None]:
    """Within this, `train` also has a sweep's bindings, which need not all reach each run."""
    token = _shared_bindings.set(bindings)
    try:
        yield
    finally:
        _shared_bindings.reset(token)


def _run(
    base_dir: str | os.PathLike[str],
    files: Sequence[str],
    bindings: Sequence[str],
    agent_name: str | None,
    given: Mapping[str, Any],
) -> Results:
    """What `train` does with arguments that it has checked. `GinCall` describes them."""
    from offline_replay.training.config import inheriting, origins, own_config
    from offline_replay.training.config.configuring import GinCall, configure
    from offline_replay.training.learner_run import train_learner

    call = GinCall(files, bindings, agent_name, given, _shared_bindings.get())
    has_objective = "objective" in given
    with origins.in_force(call.origins()):
        folder = Path(base_dir).expanduser()
        if not call.uses_gin and (has_objective or inheriting.has_objective(folder)):
            return train_learner(base_dir, given, from_gin=False, uses_published_defaults=True)

        with own_config.set_aside(), plain_errors():
            configured = parse_loading_dopamine_if_needed(functools.partial(configure, call))
            if configured.needs_dopamine:
                results: Results = dopamine_side().run_configured(base_dir, configured)
                return results
            return train_learner(
                base_dir,
                configured.values(),
                from_gin=True,
                uses_published_defaults=has_objective,
                label=configured.label,
            )


def as_texts(name: str, given: Any) -> list[str]:
    """The argument `name`, which is one text or path or several, as a list of texts."""
    items = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        items = list(given)
    texts = [plain_value(item) for item in items]
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise UsageError(f"{name} must be text, or a list of texts, not {given!r:.80}.")
    return texts


def plain_value(value: Any) -> Any:
    """Paths and NumPy's values as those that a gin file can hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) is tuple:
        return tuple(plain_value(item) for item in value)
    if type(value) in (list, range):
        return [plain_value(item) for item in value]
    if type(value) is dict:
        return {name: plain_value(item) for name, item in value.items()}
    return value
