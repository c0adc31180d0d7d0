"""Reads a CSV file of scores with a row for each game, as papers and spreadsheets have it."""

import csv
import dataclasses
import math
import re
from collections.abc import Collection
from pathlib import Path

from offline_replay.errors import DatasetError, explaining
from offline_replay.formats.games import find_game, name_key

FORM = "Give it the columns game, random and reference, as in the line Pong,-20.7,14.6"
_MAX_BYTES = 1 << 20
_GAME_HEADING = re.compile(r"(atari)?(game|env|environment|task)s?(name|id|title)?|name|title")
_GYM_ID = re.compile(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", re.IGNORECASE)
# Titles that differ from ALE's names by more than case and punctuation.
_TITLES = {
    "montezumasrevenge": "MontezumaRevenge",
    "upanddown": "UpNDown",
    "updown": "UpNDown",
    "jamesbond007": "Jamesbond",
    "robottank": "Robotank",
}
_NO_SCORE = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na")


@dataclasses.dataclass(frozen=True)
class ScoreTable:
    """Cells stay text until they are asked for, so that a total or a remark stops nothing."""

    path: Path
    delimiter: str
    headings: list[str]  # of all but the games' column
    rows: list[tuple[int, str, dict[str, str]]]  # the line, the game, and the cells by heading
    unused_rows: list[str]

    def column(self, heading: str) -> dict[str, list[float]]:
        """Each game's score, and its spread where one follows a ± sign."""
        scores: dict[str, list[float]] = {}
        for line, game, cells in self.rows:
            if (text := cells.get(heading, "")).lower() not in _NO_SCORE:
                numbers = [self._number(part.strip(), line) for part in text.split("±", 1)]
                if scores.setdefault(game, numbers) != numbers:
                    cause = f"line {line} gives {game} other scores"
                    raise DatasetError(self.path, cause, "Keep one line")
        return scores

    def notes(self, used: Collection[str | None]) -> list[str]:
        unused = {
            "rows name no game of this report, and": self.unused_rows,
            "columns": [heading for heading in self.headings if heading not in used],
        }
        return [
            f"In {self.path}, these {kind} are not used: {', '.join(names)}."
            for kind, names in unused.items()
            if names
        ]

    def _number(self, text: str, line: int) -> float:
        """One mark before three digits may be for thousands, unless it is a plain CSV's point."""
        plain = text.replace("\N{MINUS SIGN}", "-")
        marks = "[,.]" if self.delimiter == ";" else ","
        if not re.fullmatch(rf"[+-]?[1-9][0-9]{{0,2}}{marks}[0-9]{{3}}", plain):
            if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", plain):
                plain = plain.replace(",", "")
            is_plain = re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?", plain)
            if is_plain and math.isfinite(number := float(plain.replace(",", "."))):
                return number
        cause = f"line {line}: {text!r:.40} is not a plain number, or could be read in two ways"
        raise DatasetError(
            self.path, cause, "Write it as in 1234.5, with no mark between thousands"
        )


def read_score_table(path: Path, games: Collection[str]) -> ScoreTable:
    """Keeps the rows of `games`, under those spellings."""
    if path.stat().st_size > _MAX_BYTES:
        raise DatasetError(path, f"it is above the limit of {_MAX_BYTES:,} bytes", FORM)
    with explaining(path, "it is not UTF-8 text", "Save it as CSV in UTF-8", UnicodeError):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    start, delimiter, header, game_column = _find_header(path, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    spellings, rows, unused = {_game_key(game): game for game in games}, [], []
    with explaining(path, "it cannot be read as CSV", FORM, csv.Error):
        for cells in map(_stripped, reader):
            line, row = start + reader.line_num, dict(zip(header, cells, strict=False))
            if not any(cells) or cells[0].startswith("#") or cells[: len(header)] == header:
                continue
            name = cells[game_column] if game_column < len(cells) else ""
            if (game := spellings.get(_game_key(name))) is None:
                unused.append(name or f"line {line}")
            elif any(cells[len(header) :]):
                cause = f"line {line} does not have one game and one score for each heading"
                raise DatasetError(path, cause, FORM)
            else:
                rows.append((line, game, row))
    headings = [name for place, name in enumerate(header) if name and place != game_column]
    return ScoreTable(path, delimiter, headings, rows, list(dict.fromkeys(unused)))


def _game_key(name: str) -> str:
    title = name_key(_GYM_ID.sub("", name))
    return find_game(_TITLES.get(title, title)) or name_key(name)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str], int]:
    """Its line, the delimiter, the headings, and the place of the games among them."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t":
            header = _stripped(next(csv.reader([line[:1000]], delimiter=delimiter), []))
            keys = [name_key(name) for name in header]
            places = [place for place, key in enumerate(keys) if _GAME_HEADING.fullmatch(key)]
            if places and len(named := [name.casefold() for name in header if name]) > 1:
                if len({*named}) < len(named):
                    raise DatasetError(path, f"line {number} names a column twice", FORM)
                game_column = keys.index("game") if "game" in keys else places[0]
                return number, delimiter, header, game_column
    raise DatasetError(path, "no header names a column of games and one of scores", FORM)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"\ufeff') for cell in cells]
