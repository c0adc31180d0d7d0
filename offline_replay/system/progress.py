"""Progress bars for long work."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_IN_A_LOG = 60


def progress_bar(description: str, total: float | None, unit: str, show: bool = True) -> tqdm[Any]:
    """A bar on stderr that appears only once the work has taken a second.

    A file keeps every redrawing, so there it is drawn once a minute. A notebook's stream is not
    a terminal either, but it is watched.
    """
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=total is None or total >= 10_000,
        delay=1 if is_watched else _SECONDS_IN_A_LOG,
        mininterval=0.5 if is_watched else _SECONDS_IN_A_LOG,
        maxinterval=2 * _SECONDS_IN_A_LOG,
        leave=False,
        dynamic_ncols=True,
        disable=not show,
    )
