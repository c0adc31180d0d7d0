"""The picture across games: aggregate intervals, performance profiles and a learning curve."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from offline_replay.experiments import report_curves
from offline_replay.experiments.aggregates import Comparison
from offline_replay.experiments.report import Report
from offline_replay.experiments.report_curves import literal
from offline_replay.experiments.report_text import TITLES
from offline_replay.experiments.score_statistics import CONFIDENCE, interval, pooled, resampled

_THRESHOLDS, _RESAMPLES = 200, 2_000
Styles = dict[str, dict[str, Any]]


def draw_aggregates(report: Report, comparison: Comparison, seed: int = 0) -> Any:
    styles, count = report_curves.config_styles(report), len(comparison.aggregates)
    heights = (0.9 + 0.24 * count, max(3.4, 0.24 * count))
    figure = Figure(figsize=(10, sum(heights) + 0.4), layout="constrained")
    above, below = figure.subfigures(2, 1, height_ratios=heights)
    _draw_intervals(above.subplots(1, len(TITLES), sharey=True), comparison, styles)
    profiles, curves = below.subplots(1, 2)
    _draw_profiles(profiles, comparison, styles, seed)
    for aggregate in (aggregate for aggregate in comparison.aggregates if aggregate.curve):
        report_curves.draw_curve(curves, aggregate.curve, styles[aggregate.config])
    curves.set(title="Learning across games", ylabel="IQM of normalised scores")
    report_curves.against_updates(curves)
    configs = [aggregate.config for aggregate in comparison.aggregates]
    lines = [Line2D([], [], **styles[config]) for config in configs]
    below.legend(lines, map(literal, configs), loc="outside right center", frameon=False)
    games = f"{len(comparison.games)} game{'s' * (len(comparison.games) > 1)}"
    spread = f"{CONFIDENCE:.0%} intervals" if report_curves.has_intervals(report) else "one seed"
    figure.suptitle(
        f"Normalised scores on {games}: {literal(comparison.scale)} "
        f"({report.evaluation} evaluation, {spread})",
        fontsize="medium",
    )
    return figure


def _draw_intervals(panels: Any, comparison: Comparison, styles: Styles) -> None:
    for axes, (name, title) in zip(panels, TITLES.items(), strict=True):
        for row, aggregate in enumerate(comparison.aggregates):
            estimate, colour = aggregate.estimates[name], styles[aggregate.config]["color"]
            low, high = estimate.interval or (estimate.value, estimate.value)
            axes.barh(row, high - low, 0.65, low, color=colour, alpha=0.7)
            axes.vlines(estimate.value, row - 0.33, row + 0.33, color="black", linewidth=1.2)
        axes.use_sticky_edges = False
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params("y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    labels = [literal(aggregate.config) for aggregate in comparison.aggregates]
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)


def _draw_profiles(axes: Any, comparison: Comparison, styles: Styles, seed: int) -> None:
    everything = [s for one in comparison.aggregates for game in one.scores.values() for s in game]
    # A few runs score a hundred times the rest, and would squeeze all else against the edge.
    low, high = (
        np.quantile(everything, [0.02, 0.95])
        if len(everything) > 100
        else (min(everything), max(everything))
    )
    thresholds = np.linspace(min(low, 0), max(1.05 * high, 1), _THRESHOLDS)
    for aggregate in comparison.aggregates:
        games, colour = [*aggregate.scores.values()], styles[aggregate.config]["color"]
        scores, again = np.concatenate(games), pooled(resampled(games, seed, _RESAMPLES))
        shares = (scores > thresholds[:, None]).mean(axis=1)
        bands = np.array([interval((again > threshold).mean(axis=1)) for threshold in thresholds])
        axes.plot(thresholds, shares, **styles[aggregate.config], markevery=_THRESHOLDS // 8)
        axes.fill_between(thresholds, *bands.T, color=colour, alpha=0.12, linewidth=0)
    axes.set(title="Performance profiles", xlabel="Normalised score", ylim=(-0.02, 1.02))
    axes.set_ylabel("Share of runs above that score")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
