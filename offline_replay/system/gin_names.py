"""How gin finds a class by a short name. It has no hook for this.

Gin refuses a short name that two configurables share. Here the user's own wins over ours, except
in the files that we ship.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

import gin

_REGISTRY = gin.config._REGISTRY
_matching_selectors = _REGISTRY.matching_selectors
_are_ours_first = contextvars.ContextVar("our_gin_names_first", default=False)
_OUR_PACKAGE = "offline_replay."
_FRAMEWORKS = (_OUR_PACKAGE, "dopamine.")


def install(base: type) -> None:
    """Changes gin's look-up. It then also finds any subclass of `base`, decorated or not."""
    _REGISTRY.matching_selectors = functools.partial(_one_match, base)


@contextlib.contextmanager
def ours_first(is_wanted: bool = True) -> Iterator[None]:
    """Within this, a short name means our class or Dopamine's, even if the user has one too."""
    token = _are_ours_first.set(is_wanted)
    try:
        yield
    finally:
        _are_ours_first.reset(token)


def our_class(name: str) -> Any:
    """The class of ours that gin knows by this short name."""
    (selector,) = (match for match in _matching_selectors(name) if match.startswith(_OUR_PACKAGE))
    return _REGISTRY[selector].wrapper


def _one_match(base: type, selector: str) -> list[str]:
    """Returns the full names that gin should take `selector` to mean."""
    matches: list[str] = _matching_selectors(selector)
    ours = [name for name in matches if name.startswith(_FRAMEWORKS)]
    if ours and _are_ours_first.get():
        return ours
    theirs = [name for name in matches if name not in ours]
    return _register_subclass(base, selector) or theirs or ours


def _register_subclass(base: type, selector: str) -> list[str]:
    """Registers the user's subclass of this name, if gin does not know it yet.

    If a notebook has defined the class again, the new one takes the name over.
    """
    class_name = selector.rpartition(".")[2]
    for kind in _subclasses(base):
        if not kind.__qualname__.endswith(class_name):  # Gin asks for every name that it meets.
            continue
        name = f"{kind.__module__}.{kind.__qualname__}"
        is_current = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
        is_known = kind in gin.config._INVERSE_REGISTRY
        if f".{name}".endswith(f".{selector}") and is_current and not is_known:
            if name in _REGISTRY:
                _REGISTRY.pop(name)
            with gin.unlock_config():
                gin.register(kind)
            return [name]
    return []


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
