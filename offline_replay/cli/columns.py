"""Text laid out for a terminal."""

from collections.abc import Collection, Sequence

from offline_replay.system.text import printable


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = ()) -> str:
    """Cells are set to the right, but for the columns in `left`. A row may be short."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
    lines = (
        "  ".join((c.ljust if n in left else c.rjust)(widths[n]) for n, c in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
