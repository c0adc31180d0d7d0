"""A report's learning curves as a picture, with one panel for each game."""

import math
import os
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from offline_replay.errors import UsageError
from offline_replay.experiments.report import Group, Report
from offline_replay.experiments.score_statistics import CONFIDENCE

_MARKERS = "os^Dv"  # for when the ten colours run out


def save_curves(report: Report, path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"The curves need a name that ends in .png, .svg or .pdf, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_curves(report).savefig(path, dpi=130, bbox_inches="tight")


def draw_curves(report: Report) -> Any:
    """A Figure made without pyplot, which would need a display and keep global state."""
    games = list(dict.fromkeys(group.game_name for group in report.groups))
    colours = colormaps["tab10"].colors
    styles = {
        config: {"color": colours[i % 10], "marker": _MARKERS[i // 10 % 5], "markersize": 4}
        for i, config in enumerate(sorted({group.config for group in report.groups}))
    }
    columns = len(games) if len(games) <= 3 else math.ceil(math.sqrt(len(games)))
    rows = math.ceil(len(games) / columns)
    figure = Figure(figsize=(1.5 + 4.2 * columns, 0.6 + 3.2 * rows), layout="constrained")
    legend = {config: Line2D([], [], **style) for config, style in styles.items()}
    for place, game in enumerate(games, 1):
        axes = figure.add_subplot(rows, columns, place)
        longest: dict[str, int] = {}
        for group in (group for group in report.groups if group.game_name == game):
            shorter = group.final.updates < longest.setdefault(group.config, group.final.updates)
            _draw_group(axes, group, {**styles[group.config], "linestyle": ":" if shorter else "-"})
            if shorter:
                legend["shorter runs"] = Line2D([], [], color="grey", linestyle=":")
        axes.set(title=_literal(game), xlabel="Updates", ylabel="Score")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(
        legend.values(), map(_literal, legend), loc="center left", bbox_to_anchor=(1, 0.5)
    ).set_frame_on(False)
    title = f"Interquartile mean over seeds, with {CONFIDENCE:.0%} bootstrap intervals"
    figure.suptitle(title, fontsize="medium")
    return figure


def _draw_group(axes: Any, group: Group, style: dict[str, Any]) -> None:
    updates = [point.updates for point in group.curve]
    means = [point.iqm for point in group.curve]
    axes.plot(updates, means, markevery=math.ceil(len(updates) / 12), **style)
    if intervals := [point.interval for point in group.curve if point.interval]:
        low, high = zip(*intervals, strict=True)
        if len(updates) == 1:  # a band would have no width
            axes.vlines(updates, low, high, color=style["color"], alpha=0.4, linewidth=3)
        else:
            axes.fill_between(updates, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _literal(text: str) -> str:
    """Matplotlib would read what is between dollar signs as mathematics."""
    return text.replace("$", r"\$")
