"""Which form a file is packed in, and how much work it takes to get there."""

import gzip
import zlib

import numpy as np
import pytest

from offline_replay.storage import cache, packing
from tests.storage.scenes import arcade, stored


@pytest.fixture
def tries(monkeypatch):
    """Every packer that was started. Trials are short here, as if the files were large."""
    monkeypatch.setattr(packing, "_CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(packing, "_TRAINING_BYTES", 1 << 20)
    monkeypatch.setattr(packing, "_TRIAL_SOURCE_BYTES", 10_000)
    started, make = [], packing._Packer
    monkeypatch.setattr(packing, "_Packer", lambda *a: started.append(make(*a)) or started[-1])
    return started


def pack(path, frames, gzipped=True):
    source, fractions = stored(path, frames).source, []
    if not gzipped:
        path.write_bytes(gzip.decompress(path.read_bytes()))
    packed = cache.ensure_packed(source, fractions.append)
    assert packed.content_checksum() == zlib.crc32(frames)
    assert fractions == sorted(fractions) and fractions[-1] == 1
    return packed


def forms(tries):
    return [(packer._codec, packer._block_rows, packer._form.most_scenes) for packer in tries]


@pytest.mark.parametrize("gzipped", [False, True])
def test_noise_that_scrolls_soon_falls_back_to_zstd(tmp_path, tries, gzipped):
    landscape = np.random.default_rng(0).bytes(100_000)
    frames = np.array([np.frombuffer(landscape, np.uint8, 2304, 49 * n) for n in range(1500)])
    assert pack(tmp_path / "frames.gz", frames, gzipped).description.codec == "zstd"
    assert forms(tries)[0][0] == "patches"
    assert next(form for form in forms(tries) if form[0] == "zstd") == ("zstd", 4, 0)
    assert tries[0]._rows < len(frames) / 2


@pytest.mark.parametrize(("margin", "codec"), [(1.02, "patches"), (0.98, "zstd")])
def test_patches_are_kept_only_within_their_limit(tmp_path, tries, monkeypatch, margin, codec):
    monkeypatch.setattr(packing, "_TRIAL_SOURCE_BYTES", 1 << 30)
    size = pack(tmp_path / "first.gz", arcade(2000)).path.stat().st_size
    limit = margin * size / (tmp_path / "first.gz").stat().st_size
    monkeypatch.setitem(packing.SIZE_LIMITS, "patches", limit)
    assert pack(tmp_path / "again.gz", arcade(2000)).description.codec == codec


@pytest.mark.parametrize(
    ("rows", "noisy_lines", "first_form"),
    [(3000, 2, (4, 256)), (1500, 4, (4, 256)), (600, 4, (8, 64)), (9000, 0, (8, 64))],
    ids=["busy", "busier", "too short for many scenes", "calm"],
)
def test_busy_frames_get_short_blocks_and_many_scenes(
    tmp_path, tries, rows, noisy_lines, first_form
):
    frames = arcade(rows)
    frames[:, :noisy_lines] = np.random.default_rng(0).integers(0, 256, (rows, noisy_lines, 48))
    pack(tmp_path / "frames.0.gz", frames)  # Suffix 0 takes no dictionary from an earlier case.
    assert forms(tries) == [("patches", *first_form)]


def test_patches_larger_than_their_gzip_get_more_scenes(tmp_path, tries, monkeypatch):
    monkeypatch.setattr(packing, "_GOAL_SOURCE_BYTES", 0)
    monkeypatch.setattr(packing, "_TRAINING_BYTES", 8 << 20)
    rng = np.random.default_rng(0)
    rooms = rng.integers(0, 256, (120, 32, 32), np.uint8)
    frames = rooms[np.arange(6000) // 25 % 120]
    frames[:, :, 16:] = frames[:, :, :16]
    packed = pack(tmp_path / "frames.gz", frames)
    assert forms(tries) == [("patches", 8, 64), ("patches", 8, 256)]
    assert packed.path.stat().st_size <= (tmp_path / "frames.gz").stat().st_size


def test_a_noisy_start_does_not_decide_for_the_whole_file(tmp_path, tries):
    frames = arcade(3000)
    frames[:100, :16] = np.random.default_rng(0).integers(0, 256, (100, 16, 48))
    pack(tmp_path / "frames.gz", frames, gzipped=False)
    assert forms(tries) == [("patches", 8, 64)]
