"""Keeps our newer gin names out of the way of users' own classes of the same names."""

import gin

# Programs written for the first release may define these themselves, and bind them by short name.
_NEWER = {f"offline_replay.{name}" for name in ("BCQ", "IQL", "Ensemble", "Impala", "RandomShift")}
_matching_selectors = gin.config._REGISTRY.matching_selectors


def _theirs_first(selector: str) -> list[str]:
    matches: list[str] = _matching_selectors(selector)
    return [name for name in matches if name not in _NEWER] or matches


# Gin has no hook for this. It would refuse the short name as ambiguous.
gin.config._REGISTRY.matching_selectors = _theirs_first
