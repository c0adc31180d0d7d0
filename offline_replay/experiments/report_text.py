"""A report's tables as Markdown, CSV or LaTeX, and all of it as JSON."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from offline_replay.experiments.aggregates import Aggregate, Comparison, Estimate
from offline_replay.experiments.report import Group, Report
from offline_replay.experiments.score_statistics import CONFIDENCE, RESAMPLES
from offline_replay.system.text import printable
from offline_replay.system.versions import Format

FORMAT = Format("offline_replay.report", 1)
TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
_NUMERIC = ("Updates", *TITLES.values())
# An underscore inside a word, as in qr_dqn, is not markup.
_MARKUP = re.compile(r"[\\`*<>\[\]|$~&]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {c: rf"\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


class _Table(NamedTuple):
    headings: Sequence[str]
    rows: list[list[str]]
    notes: list[str]


def as_markdown(report: Report, comparison: Comparison | None = None) -> str:
    """Its columns line up in a terminal too."""
    blocks = []
    for headings, rows, notes in _tables(report, comparison):
        columns = []
        for heading, *cells in zip(headings, *(map(_markdown, row) for row in rows), strict=True):
            width = max(map(len, [heading, *cells]))
            pad, rule_end = (str.rjust, ":") if heading in _NUMERIC else (str.ljust, "-")
            columns.append(
                [pad(cell, width) for cell in (heading, rule_end.rjust(width, "-"), *cells)]
            )
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)))
        blocks.append("\n".join(f"- {_markdown(note)}" for note in notes))
    return "\n\n".join(blocks)


def as_latex(report: Report, comparison: Comparison | None = None) -> str:
    """One tabular for each table, for the booktabs package. The notes are comments."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(printable(cell).translate(_LATEX) for cell in cells) + r" \\"

    blocks = []
    for headings, rows, notes in _tables(report, comparison):
        sides = "".join("r" if heading in _NUMERIC else "l" for heading in headings)
        lines = [f"% {printable(note)}" for note in notes]
        lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(headings), r"\midrule"]
        blocks.append("\n".join([*lines, *map(line, rows), r"\bottomrule", r"\end{tabular}"]))
    return "\n\n".join(blocks)


def as_csv(report: Report, comparison: Comparison | None = None) -> str:
    """One row for each figure, unrounded. Those across games have no game."""
    rows: list[list[object]] = []
    for group in report.groups:
        final, start = group.final, [group.game_name, group.config, group.final.updates]
        for run, score in zip(group.runs, final.scores, strict=True):
            rows.append([*start, "score", run.results.seed, score, None, None])
        rows.append([*start, "iqm", None, final.iqm, *(final.interval or (None, None))])
    for aggregate in comparison.aggregates if comparison else ():
        for name, estimate in aggregate.estimates.items():
            figures = (estimate.value, *(estimate.interval or (None, None)))
            rows.append([None, aggregate.config, None, f"normalized_{name}", None, *figures])
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(
        ["game", "config", "updates", "statistic", "seed", "value", "low", "high", "evaluation"]
    )
    writer.writerows([*map(_no_formula, row), report.evaluation] for row in rows)
    return text.getvalue().removesuffix("\n")


def as_json(report: Report, comparison: Comparison | None = None) -> str:
    fields = {
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "evaluation": report.evaluation,
        "groups": [_fields(group) for group in report.groups],
        "logged_scores": report.logged_scores,
        "notes": report.notes,
    }
    if comparison:
        references = comparison.references
        fields["notes"] = [*report.notes, *comparison.notes]
        fields["aggregates"] = [_aggregate_fields(one) for one in comparison.aggregates]
        fields["normalization"] = {
            "reference": references.name,
            "source": references.source,
            "games": {game: references.span(game) for game in comparison.games},
            "left_out": comparison.left_out,
        }
    return json.dumps(FORMAT.stamp(fields), indent=1)


def all_notes(report: Report, comparison: Comparison | None) -> list[str]:
    return [note for table in _tables(report, comparison) for note in table.notes]


def _tables(report: Report, comparison: Comparison | None) -> list[_Table]:
    scores = "Final scores" if report.evaluation == "last" else "Best scores"
    headings = ("Game", "Config", "Updates", "Seeds", scores, "IQM", f"{CONFIDENCE:.0%} interval")
    which = f"Each run's score is the mean of its {report.evaluation} evaluation."
    tables = [_Table(headings, list(map(_cells, report.groups)), [which, *report.notes])]
    if comparison:
        rows = [
            [aggregate.config, *map(_with_interval, aggregate.estimates.values())]
            for aggregate in comparison.aggregates
        ]
        references = comparison.references
        about = (
            f"Across {', '.join(comparison.games)}, {comparison.scale}. "
            f"Brackets hold {CONFIDENCE:.0%} intervals from the stratified bootstrap."
        )
        notes = [about, f"Reference: {references.source}.", *comparison.notes]
        tables.append(_Table(("Config", *TITLES.values()), rows, notes))
    return tables


def _cells(group: Group) -> list[str]:
    final = group.final
    largest = max(map(abs, final.scores))
    score = f"{{:.{2 if largest < 10 else 1 if largest < 1000 else 0}f}}".format
    return [
        group.game_name,
        group.config,
        f"{final.updates:,}",
        ", ".join("?" if run.results.seed is None else str(run.results.seed) for run in group.runs),
        ", ".join(map(score, final.scores)),
        score(final.iqm),
        " to ".join(map(score, final.interval)) if final.interval else "n/a",
    ]


def _with_interval(estimate: Estimate) -> str:
    span = " ({:.2f} to {:.2f})".format(*estimate.interval) if estimate.interval else ""
    return f"{estimate.value:.2f}{span}"


def _markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _no_formula(cell: object) -> object:
    """A spreadsheet would run a label that starts as a formula does."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.startswith(("=", "+", "-", "@")) + printable(cell)


def _fields(group: Group) -> dict[str, Any]:
    return {
        "game": group.game,
        "config": group.config,
        "runs": [
            {"folder": str(run.folder), "seed": run.results.seed, "finished": run.results.finished}
            for run in group.runs
        ],
        **dataclasses.asdict(group.final),
        "curve": [dataclasses.asdict(point) for point in group.curve],
    }


def _aggregate_fields(aggregate: Aggregate) -> dict[str, Any]:
    fields: dict[str, Any] = {"config": aggregate.config}
    for name, estimate in aggregate.estimates.items():
        fields[name] = estimate.value
        fields["interval" if name == "iqm" else f"{name}_interval"] = estimate.interval
    return fields | {
        "scores": aggregate.scores,
        "curve": list(map(dataclasses.asdict, aggregate.curve)),
    }
