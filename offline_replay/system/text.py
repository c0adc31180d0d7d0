"""Shows users' text as it was typed."""


def printable(text: str) -> str:
    """On one line: newlines and other control characters are written as Python escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
