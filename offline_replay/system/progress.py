"""Progress bars for long work."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: float | None, unit: str, show: bool = True) -> tqdm[Any]:
    """A bar on stderr that appears only once the work has taken a second."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=total is None or total >= 10_000,
        delay=1,
        mininterval=0.5,
        leave=False,
        dynamic_ncols=True,
        disable=not show,
    )
