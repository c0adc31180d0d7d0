"""Makes a report: its text, and its pictures."""

import os
import sys
from collections.abc import Iterable

from offline_replay.errors import UsageError
from offline_replay.experiments import report_text
from offline_replay.experiments.aggregates import compare
from offline_replay.experiments.references import find_references
from offline_replay.experiments.report import build_report

Name = str | os.PathLike[str]
WRITERS = {
    "markdown": report_text.as_markdown,
    "json": report_text.as_json,
    "csv": report_text.as_csv,
    "latex": report_text.as_latex,
}


def print_report(
    runs: Iterable[Name],
    form: str = "markdown",
    normalize: str | None = None,
    evaluation: str = "last",
    curves: Name | None = None,
    aggregates: Name | None = None,
    no_curves: bool = False,
    seed: int = 0,
) -> None:
    """`curves` and `aggregates` name the picture of each game, and the one across games."""
    if aggregates is not None and normalize is None:
        raise UsageError("--aggregates draws normalised scores, so give --normalize too.")
    report = build_report(runs, seed, evaluation)
    comparison = (
        None if normalize is None else compare(report, find_references(normalize, report), seed)
    )
    print(WRITERS[form](report, comparison), flush=True)
    if form == "csv":  # which has no place for them
        print(*report_text.all_notes(report, comparison), sep="\n", file=sys.stderr)
    if no_curves:
        return
    from offline_replay.experiments.aggregate_plots import draw_aggregates
    from offline_replay.experiments.report_curves import draw_curves, save_picture

    pictures = [(draw_curves(report), curves or "curves.png")]
    if comparison:
        pictures.append((draw_aggregates(report, comparison, seed), aggregates or "aggregates.png"))
    for figure, name in pictures:
        save_picture(figure, name)
        print(f"Wrote {name}", file=sys.stderr)
