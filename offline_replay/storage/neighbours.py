"""Offers a packer the dictionaries of a run's earlier suffixes."""

import contextlib
from collections.abc import Callable, Iterator

from offline_replay.errors import DatasetError
from offline_replay.storage.packed_file import PackedFile

_NEIGHBOURS, _DICTIONARIES_TRIED = 64, 8


def earlier_dictionaries(
    open_suffix: Callable[[int], PackedFile], suffix: int, codec: str, row_bytes: int
) -> Iterator[bytes]:
    """Those of the suffixes before this one that were packed alike, the most used first."""
    users: dict[int, list[PackedFile]] = {}  # by the dictionary's checksum
    for earlier in range(max(0, suffix - _NEIGHBOURS), suffix):
        with contextlib.suppress(OSError, DatasetError):
            packed = open_suffix(earlier)
            theirs = packed.description
            if theirs.codec == codec and theirs.header.row_bytes == row_bytes:
                users.setdefault(theirs.dictionary[2], []).append(packed)
    # Of those used equally often, the one learnt last comes first: its play is the most recent.
    ranked = sorted(users.values(), key=len)[::-1]
    for packed, *_ in ranked[:_DICTIONARIES_TRIED]:
        with contextlib.suppress(DatasetError):
            if content := packed.dictionary():
                yield content
