"""A file or folder to read, on the local disk or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
import urllib.parse
from collections.abc import Iterator
from typing import Any, BinaryIO

from offline_replay.errors import DatasetError, MissingFileError, OfflineReplayError

_WEB = ("http://", "https://")
# Whatever the file system offers of these tells one version of a file from the next.
_VERSION_KEYS = ("size", "ETag", "etag", "md5Hash", "Last-Modified", "mtime", "updated", "created")


@dataclasses.dataclass(frozen=True)
class Location:
    """Every failure to list or read becomes a DatasetError that names this path."""

    path: str
    fs: Any = dataclasses.field(default=None, compare=False)  # None is the local disk

    @classmethod
    def parse(cls, path: str | os.PathLike[str]) -> Location:
        text = os.fsdecode(path).removeprefix("file://")
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        import fsspec

        try:
            fs, inner = fsspec.core.url_to_fs(text)
        except Exception as error:  # each file system fails in its own way
            remedy = "Check the URL, and install the fsspec driver for its protocol"
            raise DatasetError(text, f"it cannot be opened ({error})", remedy) from error
        return cls(inner.rstrip("/"), fs)

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return self.fs is None

    @property
    def name(self) -> str:
        name = (os.path if self.is_local else posixpath).basename(self.path)
        return urllib.parse.unquote(name) if self.path.startswith(_WEB) else name

    @property
    def parent(self) -> Location:
        return Location((os.path if self.is_local else posixpath).dirname(self.path), self.fs)

    def __truediv__(self, name: str) -> Location:
        if self.is_local:
            return Location(os.path.join(self.path, name))
        quoted = urllib.parse.quote(name) if self.path.startswith(_WEB) else name
        return Location(f"{self.path}/{quoted}", self.fs)

    def identity(self) -> str:
        """The same text for every way of naming this file, symlinks included."""
        return os.path.realpath(self.path) if self.is_local else str(self)

    def list(self) -> dict[str, bool]:
        """The names in this folder, each with whether it is a folder itself."""
        with self.explaining_failures():
            if self.is_local:
                with os.scandir(self.path) as entries:
                    return {entry.name: entry.is_dir() for entry in entries}
            self.fs.invalidate_cache(self.path)
            folder = self.path + "/" if self.path.startswith(_WEB) else self.path
            found = {
                Location(entry["name"].rstrip("/"), self.fs): entry["type"] == "directory"
                for entry in self.fs.ls(folder, detail=True)
            }
            return {child.name: is_folder for child, is_folder in found.items() if child != self}

    def size(self) -> int | None:
        """None where a server does not say."""
        with self.explaining_failures():
            size = os.path.getsize(self.path) if self.is_local else self.fs.size(self.path)
        return None if size is None else int(size)

    def stamp(self) -> str:
        """Text that changes when the file does."""
        with self.explaining_failures():
            if not self.is_local:
                info = self.fs.info(self.path)
                return ":".join(str(info.get(key, "")) for key in _VERSION_KEYS)
            with open(self.path, "rb") as file:
                status = os.fstat(file.fileno())
                # A gzip ends with its content's CRC, which shows a change that kept the date.
                file.seek(max(0, status.st_size - 8))
                return f"{status.st_size}:{status.st_mtime_ns}:{file.read().hex()}"

    def open(self) -> BinaryIO:
        """A stream to read from start to end, inside `explaining_failures`."""
        with self.explaining_failures():
            if self.is_local:
                return open(self.path, "rb")
            # Block size 0 streams, which also works on servers without range requests.
            options = {"block_size": 0} if self.path.startswith(_WEB) else {}
            stream: BinaryIO = self.fs.open(self.path, "rb", **options)
            return stream

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (OfflineReplayError, MemoryError):
            raise
        except Exception as error:  # remote file systems share no base error
            if self.is_local and not isinstance(error, OSError):
                raise
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> DatasetError:
        # fsspec reports any failed web request as a missing file, caused by the real failure.
        root = error if self.is_local else error.__cause__ or error
        status = getattr(root, "status", None)
        if status in (401, 403) or isinstance(root, PermissionError):
            cause = "access was refused" + (f" (HTTP {status})" if status else "")
            return DatasetError(self, cause, "Check your permissions, or use another copy")
        if status == 404 or isinstance(root, FileNotFoundError):
            cause = "it does not exist" + ("" if not self.path.startswith(_WEB) else " (HTTP 404)")
            return MissingFileError(self, cause, "Check the path, or copy it again")
        if isinstance(root, NotADirectoryError):
            return DatasetError(self, "it is not a folder", "Name a folder of replay logs")
        if self.is_local:
            return DatasetError(self, f"it cannot be read ({root})", "Check the file and the disk")
        cause = f"the connection failed ({type(root).__name__}: {root})"
        return DatasetError(self, cause, "Try again, or copy the data to a local disk")
