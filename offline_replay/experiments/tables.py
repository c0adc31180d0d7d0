"""A table of text with its notes, as Markdown or as LaTeX. Users' labels stay text in both."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Sequence

from offline_replay.system.text import printable

# An underscore inside a word, as in qr_dqn, is not markup.
_MARKUP = re.compile(r"[\\`*<>\[\]|$~&]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {c: rf"\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$"}
)


@dataclasses.dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: list[list[str]]
    notes: list[str]
    numeric: Collection[int]  # the columns that are set to the right
    bold: Collection[tuple[int, int]] = ()  # the row and the column of each cell that is
    foot: int | None = None  # the first of the rows that sum up the others
    marks: Sequence[str] = ()  # for each column, what it shares with its neighbours, or ""

    def markdown(self) -> str:
        """Its columns line up in a terminal too."""
        marked = itertools.zip_longest(self.headings, self.marks)
        headings = [_markdown(f"{name} ({mark})" if mark else name) for name, mark in marked]
        rows, columns = self._cells(_markdown, "**{}**"), []
        for place, (heading, *cells) in enumerate(zip(headings, *rows, strict=True)):
            width = max(map(len, [heading, "---", *cells]))
            pad, rule_end = (str.rjust, ":") if place in self.numeric else (str.ljust, "-")
            columns.append([pad(c, width) for c in (heading, rule_end.rjust(width, "-"), *cells)])
        lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
        return "\n".join([*lines, "", *(f"- {_markdown(note)}" for note in self.notes)])

    def latex(self) -> str:
        """A tabular for the booktabs package. The notes are comments."""
        sides = "".join("r" if n in self.numeric else "l" for n in range(len(self.headings)))
        lines = [f"% {printable(note)}" for note in self.notes]
        lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", *self._spanning_marks()]
        lines.append(" & ".join(map(_latex, self.headings)) + r" \\")
        for number, row in enumerate(self._cells(_latex, r"\textbf{{{}}}")):
            lines += [r"\midrule"] * (number in (0, self.foot))
            lines.append(" & ".join(row) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def _cells(self, escape: Callable[[str], str], in_bold: str) -> list[list[str]]:
        rows = [list(map(escape, row)) for row in self.rows]
        for row, column in self.bold:
            rows[row][column] = in_bold.format(rows[row][column])
        return rows

    def _spanning_marks(self) -> list[str]:
        cells, rules, first = [], "", 1
        for mark, same in itertools.groupby(self.marks):
            count = len(list(same))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_latex(mark)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + count - 1}}}" if mark else ""
            first += count
        return [" & ".join(cells) + r" \\", rules] if rules else []


def _markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return printable(text).translate(_LATEX)
