"""The scores that a normalised score counts as 0 and as 1, in each game."""

import csv
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from offline_replay.errors import DatasetError, UsageError, explaining
from offline_replay.experiments.report import Report
from offline_replay.formats.games import find_game

_SHIPPED = json.loads(Path(__file__).with_name("reference_scores.json").read_bytes())
_MAX_BYTES = 1 << 20
_FORM = "Give it the columns game, random and reference, as in the line Pong,-20.7,14.6"
_LABEL = "label:"


@dataclasses.dataclass(frozen=True)
class References:
    name: str  # what scores 1, as in "human play"
    source: str
    random: Mapping[str, float]
    reference: Mapping[str, float]

    def span(self, game: str) -> tuple[float, float] | None:
        """The lower score comes first, so that more stays better where random play wins."""
        if game not in self.reference:
            return None
        low, high = sorted((self.random.get(game, 0.0), self.reference[game]))
        return (low, high) if low < high else None


def find_references(choice: str, report: Report) -> References:
    """`choice` is human, dqn, logged, a label in the report, or the path of a CSV file."""
    random = _shipped("random") | _scores_of("random", report)
    labels = sorted({group.config for group in report.groups})
    if choice in ("human", "dqn"):
        name = "human play" if choice == "human" else "online DQN"
        # Five games have no published random score, and 0 may be far from it.
        known = {game: score for game, score in _shipped(choice).items() if game in random}
        return References(name, _SHIPPED["sources"][choice], random, known)
    if (label := choice.removeprefix(_LABEL)) in labels:
        return References(label, "its mean score in this report", random, _scores_of(label, report))
    if choice == "logged":
        source = "the mean return of the training data's complete episodes"
        return References("the logged play", source, random, report.logged_scores)
    if Path(choice).expanduser().is_file():
        rows = dict(_read_csv(Path(choice).expanduser()))
        random |= {game: row["random"] for game, row in rows.items() if "random" in row}
        reference = {game: row["reference"] for game, row in rows.items()}
        return References("the reference", choice, random, reference)
    raise UsageError(
        f"--normalize takes human, dqn, logged, a CSV file or a label, and {choice!r} is none of "
        f"those. The labels are: {', '.join(labels)}."
    )


def _shipped(kind: str) -> dict[str, float]:
    return {game: scores[kind] for game, scores in _SHIPPED["games"].items() if kind in scores}


def _scores_of(label: str, report: Report) -> dict[str, float]:
    groups = report.longest().get(label, {})
    return {game: sum(g.final.scores) / len(g.final.scores) for game, g in groups.items()}


def _read_csv(path: Path) -> Iterator[tuple[str, dict[str, float]]]:
    if path.stat().st_size > _MAX_BYTES:
        raise DatasetError(path, f"it is above the limit of {_MAX_BYTES:,} bytes", _FORM)
    with explaining(path, "it is not UTF-8 text", "Save it as CSV in UTF-8", UnicodeError):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    start, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    seen: dict[str, dict[str, float]] = {}
    with explaining(path, "it cannot be read as CSV", _FORM, csv.Error):
        for cells in ([cell.strip() for cell in row] for row in reader):
            where, row = (
                f"line {start + 1 + reader.line_num}",
                dict(zip(header, cells, strict=False)),
            )
            if not any(cells) or cells[0].startswith("#") or _names(cells)[: len(header)] == header:
                continue
            if any(cells[len(header) :]) or not (row.get("game") and row.get("reference")):
                cause = f"{where} does not have one game and one reference score"
                raise DatasetError(path, cause, _FORM)
            game = find_game(row["game"]) or row["game"]
            given = (name for name in ("random", "reference") if row.get(name))
            scores = {name: _number(row[name], delimiter, path, where) for name in given}
            if seen.setdefault(game, scores) != scores:
                raise DatasetError(path, f"{where} gives {game} other scores", "Keep one line")
            yield game, scores


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t":
            header = _names(next(csv.reader([line[:1000]], delimiter=delimiter), []))
            if {"game", "reference"} <= {*header}:
                if any(header.count(name) > 1 for name in ("game", "random", "reference")):
                    raise DatasetError(path, f"line {number + 1} names a column twice", _FORM)
                return number, delimiter, header
    raise DatasetError(path, "no header names the columns game and reference", _FORM)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(' "\ufeff\xa0').lower() for cell in cells]


def _number(text: str, delimiter: str, path: Path, where: str) -> float:
    """Where commas do not part the columns, a mark before three digits may be for thousands."""
    plain = text.replace("\N{MINUS SIGN}", "-")
    is_doubtful = re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", plain) or (
        delimiter == ";" and re.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}", plain)
    )
    if not is_doubtful and re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?", plain):
        number = float(plain.replace(",", "."))
        if math.isfinite(number):
            return number
    cause = f"{where}: {text!r:.40} is not a plain number, or could be read in two ways"
    raise DatasetError(path, cause, "Write it as in 1234.5, with no mark between thousands")
