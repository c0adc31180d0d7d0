"""What a sweep's run was asked to be, so that one of other settings is never taken for it."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import re
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from gin import config_parser

from offline_replay.config.gin_files import open_gin_file, require_gin_files
from offline_replay.episodes.checkpoint import open_checkpoint
from offline_replay.episodes.corpus import Corpus
from offline_replay.episodes.fingerprints import fingerprint
from offline_replay.episodes.identity import agree, first_part
from offline_replay.errors import DatasetError, UsageError
from offline_replay.formats.layouts.layout import CheckpointFiles
from offline_replay.formats.location import Location
from offline_replay.runs.identity import differences, in_effect
from offline_replay.system.all_cores import run_on_all_cores
from offline_replay.system.versions import Format

FORMAT = Format("offline_replay.sweep_run", 1)
FILE_NAME = "sweep.json"

_QUOTED_REFERENCE = re.compile(r"'([@%][\w./]+(\(\))?)'")
# `differences` leaves these to the data's fingerprint, which a run has only once it has started.
_CHOOSING_DATA = [f"FixedReplayRunner.{name}" for name in ("games", "suffixes", "skip_bad")]


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that the seeds of one game and one config share."""

    bindings: dict[str, str]  # the last value of each gin parameter, as text
    data: str  # by the files' sizes and last bytes, which is all that version 0.1 recorded
    skip_bad: bool
    content: str | None = None  # the same however the data is kept, as in a packed copy
    mended: bool = False  # whether its rewards were stored a row early, and are moved on opening
    run_per_seed: bool = False
    suffixes: str | None = None

    @property
    def in_effect(self) -> dict[str, str]:
        """The bindings as a run's config.gin would have them."""
        return in_effect({n: _QUOTED_REFERENCE.sub(r"\1", v) for n, v in self.bindings.items()})

    def number(self, setting: str) -> int | None:
        """The value of a setting of the runner, if gin gives it as a plain number."""
        value = self.in_effect.get(f"FixedReplayRunner.{setting}", "")
        return int(value) if value.isdecimal() else None

    def changes_from(self, before: Settings, any_run: bool = False) -> list[str]:
        """With `any_run`, `before` may be of another seed, and so of that seed's logged run."""
        if any_run and before.run_per_seed:
            is_same = self.suffixes == before.suffixes
        elif before.content:
            is_same = agree(self.content or "", before.content)
        else:
            is_same = self.data == before.data
        changes = [] if is_same else ["other data"]
        if self.skip_bad != before.skip_bad:
            changes.append("--skip_bad" if before.skip_bad else "no --skip_bad")
        old, new = before.in_effect, self.in_effect
        names = [*differences(old, new), *(n for n in _CHOOSING_DATA if old.get(n) != new.get(n))]
        return changes + [f"{n} = {old.get(n, 'unset')} (now {new.get(n, 'unset')})" for n in names]


def write_settings(folder: Path, settings: Settings) -> None:
    FORMAT.write(folder / FILE_NAME, dataclasses.asdict(settings))


def read_settings(folder: Path) -> Settings:
    path = folder / FILE_NAME
    if not path.exists():
        cause = "it holds a run that no sweep started, so its settings are unknown"
        raise DatasetError(folder, cause, "Choose another --base_dir")
    remedy = "Copy it from another seed of this config, or choose another --base_dir"
    fields = FORMAT.read(path, remedy)
    try:
        bindings = dict(fields["bindings"])
        later = {
            n: fields[n] for n in ("content", "mended", "run_per_seed", "suffixes") if n in fields
        }
        return Settings(bindings, fields["data"], fields["skip_bad"], **later)
    except (KeyError, TypeError, ValueError) as error:
        raise DatasetError(path, f"a field is missing or wrong ({error})", remedy) from None


def data_digest(checkpoints: Sequence[CheckpointFiles]) -> str:
    """Reads almost nothing, and stays the same when the files are moved or copied."""
    marks = [
        [files.suffix, [_mark(files.columns[name]) for name in sorted(files.columns)]]
        for files in checkpoints
    ]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:16]


def content_digest(checkpoints: Sequence[CheckpointFiles]) -> tuple[str, bool]:
    """In parts, as `agree` compares them: the identities, and then the fingerprints' parts.

    With it comes whether any of the data is mended.
    """
    mended = []

    def identify(files: CheckpointFiles, _: object) -> list[str]:
        try:
            corpus = Corpus([checkpoint := open_checkpoint(files)])
            mended.append(checkpoint.unmended is not None)
            rest = fingerprint(corpus, corpus.all_episodes()).split("-")
            return [f"{files.suffix}:{first_part(checkpoint.identity)}", *rest]
        except DatasetError:  # Training reports it, or skips it.
            return []

    marks = filter(None, run_on_all_cores(identify, checkpoints, "Identifying the data"))
    parts = (" ".join(part).encode() for part in itertools.zip_longest(*marks, fillvalue=""))
    return "-".join(hashlib.sha256(part).hexdigest()[:16] for part in parts), any(mended)


def _mark(file: Location) -> str:
    try:
        size = file.size()
        if not (size and file.is_local):
            return str(size)
        with file.open() as stream:
            stream.seek(max(0, size - 8))  # A gzip ends with its content's CRC.
            return f"{size}:{stream.read().hex()}"
    except DatasetError:  # Training reports it, or skips it.
        return "unreadable"


class GinText(config_parser.ParserDelegate):
    """Gin files and bindings, parsed without importing what they configure."""

    def __init__(self, files: Sequence[str], bindings: Sequence[str]) -> None:
        self.bindings: dict[str, str] = {}
        self.contents: dict[Path, bytes] = {}  # of the files, and of those that they include
        try:
            for name in files:
                self._parse_file(name)
            self._parse("\n".join(bindings))
        except SyntaxError as error:
            raise UsageError(
                f"The gin configuration cannot be read: {error.msg.rstrip('.')}, "
                f"in {(error.text or '').strip()!r}. Text needs its own quotes."
            ) from error
        except (tokenize.TokenError, UnicodeError) as error:
            raise UsageError(f"The gin configuration cannot be read: {error}.") from error

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        return f"@{scoped_configurable_name}{'()' if evaluate else ''}"

    def macro(self, macro_name: str) -> str:
        return f"%{macro_name}"

    def _parse_file(self, name: str) -> None:
        require_gin_files([name])
        with open_gin_file(name) as file:
            self.contents[Path(file.name)] = Path(file.name).read_bytes()
            self._parse(file)

    def _parse(self, text: str | TextIO) -> None:
        for statement in config_parser.ConfigParser(text, self):
            if isinstance(statement, config_parser.IncludeStatement):
                self._parse_file(statement.filename)
            elif isinstance(statement, config_parser.BindingStatement):
                name = f"{statement.scope}/{statement.selector}.{statement.arg_name}".strip("/.")
                self.bindings[name] = repr(statement.value)
