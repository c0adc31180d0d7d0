"""A checkpoint's identity follows its content, and nothing else."""

import gzip
import shutil

import fsspec
import numpy as np
import pytest

from offline_replay import open_dataset
from offline_replay.dataset import identity
from offline_replay.dataset.narrowing import narrowed
from offline_replay.dataset.whole_checkpoint import read_whole_checkpoint
from offline_replay.formats.location import Location
from tests.handmade import npy_header, write_log


def identity_at(path):
    return open_dataset(path).checkpoints[0].identity


@pytest.fixture(params=["small", "large"])
def log(request, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SAMPLE_BYTES", 640)
    if request.param == "large":
        monkeypatch.setattr(identity, "_WHOLE_BYTES", 1000)
    return write_log(tmp_path / "logs")


def test_every_way_of_keeping_the_files_gives_one_identity(log, tmp_path, cache_dir):
    expected, frames = identity_at(log.folder), log.arrays["observation"]
    assert identity_at(shutil.copytree(log.folder, tmp_path / "copy")) == expected
    assert read_whole_checkpoint(Location.parse(log.folder), 0, [])[0].identity == expected
    remote = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(log.folder), remote, recursive=True)
    assert identity_at(remote) == expected
    content = log.content("observation")
    for stored in (
        content,
        gzip.compress(content, 9),
        gzip.compress(content[:500]) + gzip.compress(content[500:]),
        gzip.compress(npy_header(frames.shape, align=16) + frames.tobytes()),
    ):
        log.path("observation").write_bytes(stored)
        assert identity_at(log.folder) == expected
    assert not list(cache_dir.iterdir())


def test_one_changed_value_gives_another_identity(log):
    is_whole = log.arrays["observation"].nbytes <= identity._WHOLE_BYTES
    seen = {identity_at(log.folder)}
    for name, row in (("observation", 50 if is_whole else 5), ("action", 50), ("reward", 50)):
        log.set_rows(name, row, 7)
        seen.add(identity_at(log.folder))
    assert len(seen) == 4


def test_identities_are_the_same_in_every_release(tmp_path):
    assert identity_at(write_log(tmp_path).folder) == "f062b803753826e58cf6bf11d221dd9e"


def test_no_value_changes_when_a_column_is_narrowed():
    for values in (np.uint32([1, 2**32 - 1]), np.float32([1, -0.0]), np.int32([1, 128])):
        assert narrowed(values) is values
    assert narrowed(np.float32([-1, 0, 1])).dtype == narrowed(np.uint32([127])).dtype == np.int8
