"""A report as a Markdown table, or as JSON."""

import dataclasses
import json
import re
from typing import Any

from offline_replay.experiments.report import Group, Report
from offline_replay.experiments.score_statistics import CONFIDENCE, RESAMPLES
from offline_replay.system.versions import Format

FORMAT = Format("offline_replay.report", 1)

_HEADINGS = (
    "Game",
    "Config",
    "Updates",
    "Seeds",
    "Final scores",
    "IQM",
    f"{CONFIDENCE:.0%} interval",
)
# An underscore inside a word, as in qr_dqn, is not markup.
_MARKUP = re.compile(r"[\\`*<>\[\]|$~&]|(?<![^\W_])_|_(?![^\W_])")
_NUMERIC = ("Updates", "IQM")


def as_markdown(report: Report) -> str:
    """Its columns line up in a terminal too."""
    rows = [list(map(_as_text, _cells(group))) for group in report.groups]
    columns = []
    for heading, *cells in zip(_HEADINGS, *rows, strict=True):
        width = max(map(len, [heading, *cells]))
        pad, rule_end = (str.rjust, ":") if heading in _NUMERIC else (str.ljust, "-")
        rule = rule_end.rjust(width, "-")
        columns.append([pad(cell, width) for cell in (heading, rule, *cells)])
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    if report.notes:
        lines += ["", *(f"- {_as_text(note)}" for note in report.notes)]
    return "\n".join(lines)


def as_json(report: Report) -> str:
    fields = {
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "groups": [_fields(group) for group in report.groups],
        "notes": report.notes,
    }
    return json.dumps(FORMAT.stamp(fields), indent=1)


def _as_text(text: str) -> str:
    """Markdown that shows a user's text as it was typed, on one line."""
    visible = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return _MARKUP.sub(r"\\\g<0>", visible)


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
