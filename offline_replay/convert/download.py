"""Downloads a file into the cache, going on from where an earlier try stopped."""

import hashlib
import http.client
import os
import re
import ssl
import urllib.error
import urllib.request
from pathlib import Path

import filelock

from offline_replay.errors import DatasetError, UsageError
from offline_replay.system.progress import progress_bar
from offline_replay.system.resources import cache_folder

_TRIES_WITHOUT_PROGRESS = 3
_SECONDS_OF_SILENCE = 60
_NETWORK_ERRORS = (
    urllib.error.URLError,
    http.client.HTTPException,
    ssl.SSLError,
    ConnectionError,
    TimeoutError,
)
_BY_HAND = "Download the file by hand, and give its path"


def download(url: str) -> Path:
    """The local copy of `url`. A whole one is never fetched again."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{url} is not an http or https URL.")
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / url.rpartition("/")[2]
    part = folder / "unfinished"
    with filelock.FileLock(folder / ".lock"):
        furthest = failures = 0
        while not target.exists():
            try:
                _fetch_rest(url, part)
                os.replace(part, target)
            except _NETWORK_ERRORS as error:
                refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
                failures = 0 if _size(part) > furthest else failures + 1
                furthest = max(furthest, _size(part))
                if refused or failures == _TRIES_WITHOUT_PROGRESS:
                    remedy = _BY_HAND if refused else "Run this again to go on from there"
                    cause = f"the download stopped after {_size(part):,} bytes ({error})"
                    raise DatasetError(url, cause, remedy) from None
    return target


def _fetch_rest(url: str, part: Path) -> None:
    version_file = part.with_name("version")
    have = _size(part)
    headers = {"User-Agent": "offline_replay"}
    if have:
        headers["Range"] = f"bytes={have}-"
        if version_file.exists() and (version := version_file.read_text()):
            headers["If-Range"] = version  # A file that has changed comes whole.
    try:
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=_SECONDS_OF_SILENCE)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not have:
            raise
        part.unlink()
        return _fetch_rest(url, part)
    with response:
        if response.headers.get_content_type() == "text/html":
            raise DatasetError(url, "the server sent a web page, not the file", _BY_HAND)
        if response.status == http.HTTPStatus.PARTIAL_CONTENT:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers["Content-Range"] or "")
            if span is None or int(span[1]) != have:
                part.unlink(missing_ok=True)
                raise ConnectionError("the server sent another part of the file")
            total = int(span[2])
        else:
            have, total = 0, response.length
            version = response.headers["ETag"] or response.headers["Last-Modified"] or ""
            part.write_bytes(b"")
            version_file.write_text(version)
        with part.open("ab") as file, progress_bar("Downloading", total, "B") as bar:
            bar.update(have)
            while chunk := response.read1(1 << 20):
                file.write(chunk)
                bar.update(len(chunk))
    if total is not None and _size(part) != total:
        raise ConnectionError(f"the connection closed short of {total:,} bytes")
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
