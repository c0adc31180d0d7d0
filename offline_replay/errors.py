"""The errors and warnings that users are meant to read."""

import contextlib
import warnings
from collections.abc import Iterator


class OfflineReplayError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback."""


class UsageError(OfflineReplayError, ValueError):
    """An argument or a setting cannot work."""


class RowError(UsageError, IndexError):
    """An index names padding, a stale row, or something else that is not data."""


class MissingExtraError(OfflineReplayError, ImportError):
    """An optional dependency is not installed."""


class DatasetError(OfflineReplayError, ValueError):
    """A file or folder cannot be used.

    Args:
        path: The file or folder.
        cause: What is wrong with it.
        remedy: What to do about it. All three are also attributes.
    """

    def __init__(self, path: object, cause: str, remedy: str) -> None:
        super().__init__(str(path), cause, remedy)
        self.path = str(path)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. {self.remedy}."


class MissingFileError(DatasetError):
    """A file or folder that is needed does not exist."""


class CacheError(DatasetError):
    """The cache, not the dataset, is at fault: a full disk or a damaged packed file."""


class NewerFormatError(DatasetError):
    """A later release of offline_replay wrote the file."""


class DtypeError(DatasetError):
    """A column's values do not fit the dtype that was asked for."""

    column: str


class DatasetWarning(UserWarning):
    """Something was assumed, skipped or looks wrong, and work went on."""


COPY_AGAIN = "Copy or download this file again, or leave its suffix out"


def warn(message: str) -> None:
    warnings.warn(message, DatasetWarning, stacklevel=3)


@contextlib.contextmanager
def explaining(path: object, cause: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns another library's errors of these kinds, or of any kind, into a DatasetError."""
    try:
        yield
    except DatasetError:
        raise
    except Exception as error:
        if kinds and not isinstance(error, kinds):
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise DatasetError(path, f"{cause} ({reason:.300})", remedy) from error


def require_positive(**values: int) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__") or value < 1:
            raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")


def require_discount(gamma: float) -> None:
    if not 0 <= gamma <= 1:
        raise UsageError(f"gamma must be from 0 to 1, not {gamma!r}.")
