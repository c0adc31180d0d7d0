"""Writes a run's settings as gin, so that a run from Python can be compared and repeated."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

import cloudpickle
import gin
from flax import linen as nn

from offline_replay.agents.networks import NETWORK_DEFAULTS
from offline_replay.agents.objective import Objective, Published
from offline_replay.config import saved_config
from offline_replay.errors import warn
from offline_replay.formats.web import without_credentials
from offline_replay.runs.identity import settings_in
from offline_replay.runs.settings import (
    DEFAULTS,
    GIN_NAMES,
    GROUP_DEFAULTS,
    GROUPS,
    OF_PLAY,
    RUNNER,
    Settings,
)
from offline_replay.training.run import ForLoading

FOR_ACTING = ("objective", "network", "preprocess_fn", "stack_size", "epsilon_eval", *OF_PLAY)
# Nothing binds this macro, so a config.gin that has it is refused until its value is supplied.
_UNNAMED = "%GIVEN_IN_PYTHON"
_OF_OPTIMIZER = ("optimizer", "learning_rate", "optimizer_settings")


def as_gin(value: Any) -> str | None:
    """None for what gin cannot name, such as a Dataset or a function that it does not know."""
    if type(value) in (list, tuple, dict):
        is_dict = isinstance(value, dict)
        items = [as_gin(item) for item in (value.values() if is_dict else value)]
        if None in items or (is_dict and None in map(as_gin, value)):
            return None
        texts = map(_Text, items)
        return repr(dict(zip(value, texts, strict=True)) if is_dict else type(value)(texts))
    is_finite_float = type(value) is float and math.isfinite(value)
    if is_finite_float or type(value) in (str, int, bool, type(None)):
        return repr(value)
    known = gin.config._REGISTRY.items()
    return next((f"@{name}" for name, entry in known if entry.wrapper is value), None)


class _Text(str):
    __repr__ = str.__str__


@dataclasses.dataclass
class _Description:
    """The bindings that build some objects again, as far as gin can."""

    bindings: dict[str, str] = dataclasses.field(default_factory=dict)
    modules: set[str] = dataclasses.field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        """Of a user's class we only know the attributes that are named like its arguments."""
        is_ours = all(module.startswith("offline_replay.") for module in self.modules)
        return is_ours and _UNNAMED not in self.bindings.values()

    def add(self, name: str, value: Any) -> None:
        kind, text = type(value), as_gin(value)
        entry = gin.config._INVERSE_REGISTRY.get(kind)
        if text is None and (entry or isinstance(value, Objective | nn.Module)):
            owner = (
                gin.config._REGISTRY.minimal_selector(entry.selector) if entry else kind.__name__
            )
            text = f"@{owner}()"
            for parameter in inspect.signature(kind).parameters.values():
                is_flaxs = isinstance(value, nn.Module) and parameter.name in ("parent", "name")
                if not (is_flaxs or str(parameter).startswith("*")):
                    self.add(f"{owner}.{parameter.name}", getattr(value, parameter.name, ...))
        for each in value if isinstance(value, list | tuple) else [value]:
            if text is not None and "@" in text and (module := getattr(each, "__module__", None)):
                self.modules.add(module)
        self.bindings[name] = text or _UNNAMED

    def lines(self) -> list[str]:
        return [f"{name} = {text}" for name, text in self.bindings.items()]


def describe_run(
    settings: Settings, objects: Collection[str], used: Collection[str], from_gin: bool
) -> tuple[str, ForLoading]:
    """The config.gin of a run of our own learner, and what its checkpoints keep for loading.

    Args:
        objects: The settings that were given in Python, and that are not plain data.
        used: As in RunDefaults.
        from_gin: Whether the other settings are bound in gin.
    """
    in_use = _in_use(settings, used)
    config = bound = ""
    modules: dict[str, str] = {}
    if from_gin:
        every = (f"OfflineNetwork.{name}" for name in NETWORK_DEFAULTS)
        unused = [name for name in (*every, *_optimizer_names()) if name not in in_use]
        config, bound = saved_config.operative_config(unused, True), saved_config.bound_config()
        modules = saved_config.user_modules()
    plain, known = [f"{RUNNER}.agent = @OfflineAgent"], settings_in(config)
    described, for_acting, pickled = [], [], {}
    for name, (setting, value) in in_use.items():
        if setting not in objects or _is_data(value):
            if _is_data(value) and settings_in(f"{name} = 0").keys() - known.keys():
                plain.append(f"{name} = {as_gin(value)}")
            continue
        description = _Description()
        description.add(name, value)
        modules |= saved_config.folders_of(description.modules)
        if setting not in ("replay_dir", "callbacks") or description.bindings[name] != _UNNAMED:
            described += description.lines()
        if setting in FOR_ACTING and not description.is_whole:
            pickled[setting] = getattr(settings, setting)
            modules |= saved_config.folders_of([getattr(value, "__module__", "")])
        if setting in FOR_ACTING:
            for_acting.append((setting, description))
    blob = _pickle(pickled)
    kept = [line for s, each in for_acting if not (blob and s in pickled) for line in each.lines()]
    imports = [f"import {name}" for name in ("offline_replay.stock", *modules)]

    def text(start: str, lines: list[str]) -> str:
        have = start.splitlines()
        added = [line for line in (*plain, *lines) if line not in have]
        parts = [*(line for line in imports if line not in have), *have, "", *sorted(added), ""]
        return without_credentials("\n".join(parts))

    return text(config, described), ForLoading(text(bound, kept), modules, blob)


def _is_data(value: Any) -> bool:
    """Whether gin writes it without a reference."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return not callable(value) and as_gin(value) is not None


def _optimizer_names() -> list[str]:
    parameters = ("learning_rate", *GROUP_DEFAULTS["optimizer_settings"])
    return [*GIN_NAMES["optimizer"], *(f"create_optimizer.{name}" for name in parameters)]


def _in_use(settings: Settings, used: Collection[str]) -> dict[str, tuple[str, Any]]:
    """For each gin name that has an effect, its setting and its value."""
    found = {}
    for setting, names in GIN_NAMES.items():
        value = getattr(settings, setting)
        is_default = _is_data(value) and value == DEFAULTS[setting]
        # A default under the first of several names would override what is later bound on another.
        name = next((n for n in names if n.startswith("Runner.")), None) if is_default else None
        if value is not None and (not is_default or name or len(names) == 1):
            found[name or names[0]] = setting, value
    found.setdefault("create_optimizer.learning_rate", ("learning_rate", Published().learning_rate))
    groups = GROUP_DEFAULTS | {"network": {n: v for n, v in NETWORK_DEFAULTS.items() if n in used}}
    if settings.replay_scheme != "prioritized":
        del groups["priorities"]
    for group, defaults in groups.items():
        for name, default in defaults.items():
            found[f"{GROUPS[group]}.{name}"] = group, getattr(settings, group).get(name, default)
    idle = () if "optimizer" in used else _OF_OPTIMIZER
    return {name: pair for name, pair in found.items() if pair[0] not in idle}


def _pickle(objects: Mapping[str, Any]) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(objects)) if objects else None
    except Exception as error:  # Any object may refuse in a way of its own.
        warn(
            f"The run's {' and '.join(objects)} cannot be pickled ({error}), so load_policy will "
            "look for it by name. Define it in a module, or without a gin decorator."
        )
        return None
