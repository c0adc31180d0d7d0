import gzip
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_replay import DatasetWarning
from offline_replay.storage import cache, dictionaries, patch_encoder, patch_writer
from offline_replay.storage.adler import adler32
from offline_replay.storage.frame_store import FrameStore
from offline_replay.storage.frames import PackedFrames
from offline_replay.storage.old_patches import apply_old_record, skip_to_old_scene
from offline_replay.storage.packed_file import PackedFile
from offline_replay.storage.patch_decoder import decode_block
from offline_replay.storage.patch_encoder import PatchEncoder
from offline_replay.storage.patches import (
    PatchDictionary,
    apply_record,
    skip_to_scene,
    split_dictionary,
)
from offline_replay.storage.zstd_library import DECOMPRESS, WORKSPACE
from offline_replay.training.record_play import record
from tests.handmade import flip_bit
from tests.storage.scenes import arcade, horizon, stored, storm
from tests.training.small_runs import ROOT, python


def naive_decode(block, dictionary, size):
    """Follows the description at the top of patches.py, and counts what it meets."""
    words_start = 8 + size * int.from_bytes(dictionary[:8], "little")
    frames, met, rest = [], set(), bytearray(block)

    def take(count):
        taken, rest[:count] = rest[:count], b""
        return int.from_bytes(taken, "little")

    def take_count():
        count = take(1)
        met.add("long count" if count == 255 else "count")
        return take(3) if count == 255 else count

    while rest:
        length = take_count()
        left, flags = len(rest) - length, take(1)
        if flags & 2:
            frames.append(zstandard.decompress(bytes(rest[: length - 1]), size))
            take(length - 1)
            met.add("whole")
            continue
        met.add("cut" if flags & 1 and frames else "frame")
        frame = bytearray(dictionary[8 + size * take(1) :][:size] if flags & 1 else frames[-1])
        fills = take_count() if flags & 4 else 0
        for _ in range(fills):
            offset, length, value = take(2), take(1), take(1)
            frame[offset : offset + length] = [value] * length
            met.add("fill" if fills < 255 else "many fills")
        for number in range(flags // 16):
            met.add(f"list {number}")
            gap_bits, word_bits = (3 + bits for bits in divmod(take(1), 16))
            tokens = take_count()
            bits, place = take(-(-tokens * (gap_bits + word_bits) // 8)), 0
            for _ in range(tokens):
                bits, gap = divmod(bits, 2**gap_bits)
                bits, number = divmod(bits, 2**word_bits)
                if gap == 2**gap_bits - 1:
                    place += number
                    met.add("jump")
                else:
                    place += gap
                    start = words_start + 8 * number
                    frame[8 * place : 8 * place + 8] = dictionary[start : start + 8]
        place = 0
        for gap, mask in [(take(1), take(1)) for _ in range(take_count() if flags & 8 else 0)]:
            place += gap
            met.add("literal" if mask else "empty literal")
            for byte in range(8):
                if mask >> byte & 1:
                    frame[8 * place + byte] = take(1)
        assert len(rest) == left
        frames.append(frame)
    return b"".join(frames), met


def decode(blocks, content, size, block_rows):
    dictionary = PatchDictionary(content, size)
    return b"".join(decode_block(block, dictionary, size, block_rows) for block in blocks)


def apply(start, end, frame, size, dictionary):
    zstd = (DECOMPRESS, WORKSPACE.context)
    return apply_record(start, end, 0, frame, size, dictionary.address, zstd)


def apply_old(start, end, frame, size, dictionary):
    return apply_old_record(start, end, 0, frame, size, dictionary.address)


def changing_frames(rng, rows, size):
    """From no change to a whole new frame, in bytes, words and runs, with repeats and blanks."""
    frames = np.zeros((rows, size), np.uint8)
    for row in range(rows):
        frames[row] = frames[row - 1 if rng.random() < 0.8 else rng.integers(rows)]
        places = rng.integers(size, size=rng.choice([0, 1, 5, 40, size]))
        frames[row, places] = rng.integers(rng.choice([2, 256]), size=len(places))
        for start in rng.integers(-20, size, size=rng.choice([0, 0, 3])):
            frames[row, max(start, 0) : start + rng.choice([21, 40, 600])] = rng.integers(256)
        frames[row, [0, -1]] ^= rng.integers(2, size=2).astype(np.uint8) * 128
    return frames


def worn_encoder(size, block_rows):
    """It knows more words than are common, and has scenes that suit no other frames."""
    encoder = PatchEncoder(size, block_rows)
    noise = np.random.default_rng(0).integers(0, 256, (1 + 10_000 // size, size), "u1")
    for _ in range(3):
        encoder.encode(np.concatenate([np.roll(noise, 8 * turn, axis=1) for turn in range(8)]))
    return encoder


@settings(max_examples=60)
@given(st.sampled_from([512, 520, 7056]), st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_both_decoders_give_the_frames_back(size, rows, block_rows, seed):
    frames = changing_frames(np.random.default_rng(seed), rows, size)
    encoder = (worn_encoder if seed % 2 else PatchEncoder)(size, block_rows)
    if seed % 3:
        encoder.learn([frames])
    cut = rows // 2 // block_rows * block_rows
    blocks = encoder.encode(frames[:cut]) + encoder.encode(frames[cut:])
    content = encoder.dictionary()
    assert decode(blocks, content, size, block_rows) == frames.tobytes()
    assert b"".join(naive_decode(block, content, size)[0] for block in blocks) == frames.tobytes()


def test_a_scene_is_the_background_without_its_sprites(tmp_path):
    rng = np.random.default_rng(0)
    background = rng.integers(0, 256, 7056, np.uint8)
    frames = np.tile(background, (400, 1))
    for frame in frames:
        frame[rng.integers(7056, size=40)] = 0
    content = cache.ensure_packed(stored(tmp_path / "frames.gz", frames).source).dictionary()
    blank, scene = split_dictionary(content, 7056)[0].view(np.uint8)
    assert not blank.any() and np.array_equal(scene, background)


def test_the_largest_frames_and_a_full_dictionary():
    rng, size = np.random.default_rng(0), 1 << 16
    noise = rng.integers(0, 256, (20, size), np.uint8)
    # A word must come up many times to join a dictionary that is nearly full.
    chunks = [np.roll(noise, 8 * turn, axis=1) for turn in range(14)]
    chunks.append(changing_frames(rng, 30, size))
    encoder = PatchEncoder(size, 5, most_scenes=8)
    blocks = [block for chunk in chunks for block in encoder.encode(chunk)]
    content = encoder.dictionary()
    assert len(content) == 8 + 8 * size + 8 * patch_writer.MAX_WORDS
    assert decode(blocks, content, size, 5) == np.concatenate(chunks).tobytes()
    assert naive_decode(blocks[-1], content, size)[0] == chunks[-1][-5:].tobytes()


def test_the_last_scene_can_be_named():
    frames = np.random.default_rng(0).integers(0, 256, (300, 512), np.uint8)
    encoder = PatchEncoder(512, 1, patch_encoder.MAX_SCENES)
    blocks = [encoder.encode(frame[None])[0] for frame in frames]
    assert blocks[254] == bytes([2, 1, 255]) and len(blocks[255]) > 512
    assert decode(blocks, encoder.dictionary(), 512, 1) == frames.tobytes()


def test_a_literal_changes_any_choice_of_a_words_bytes():
    masks = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    background, others = np.random.default_rng(0).integers(0, 128, (2, 1, 2048), np.uint8)
    frames = np.where(masks.reshape(1, -1), others + 128, background)
    content = (1).to_bytes(8, "little") + background.tobytes()
    blocks = PatchEncoder(2048, 1, shared=content).encode(frames)
    assert "literal" in naive_decode(blocks[0], content, 2048)[1]
    assert decode(blocks, content, 2048, 1) == frames.tobytes()


def test_the_commonest_words_come_first():
    frames = np.zeros((40, 64), np.int64)
    frames[:, 5] = [11, 22, 33, 22] * 10
    frames[7, 9] = 44
    encoder = PatchEncoder(512, 1, most_scenes=2)
    encoder.learn([frames.view(np.uint8)])
    assert split_dictionary(encoder.dictionary(), 512)[1].tolist() == [22, 11, 33]


def test_the_twin_meets_every_kind_of_record():
    frames = changing_frames(np.random.default_rng(0), 200, 7056)
    frames[100] = np.arange(7056) % 1001
    encoder = worn_encoder(7056, 8)
    blocks = encoder.encode(frames)
    content = encoder.dictionary()
    met = set().union(*(naive_decode(block, content, 7056)[1] for block in blocks))
    sample = PackedFile(Path(__file__).parents[1] / "stored/packed/v4.packed")
    decoded = [naive_decode(block, sample.dictionary(), 48 * 48) for block in sample._blocks()]
    assert b"".join(frames for frames, _ in decoded) == storm(900).tobytes()
    met = met.union(*(kinds for _, kinds in decoded))
    kinds = {"count", "long count", "cut", "frame", "whole", "fill", "list 0", "list 1", "jump"}
    assert met == kinds | {"literal", "empty literal"}


def test_more_flat_runs_than_a_short_count_holds():
    frames = np.random.default_rng(0).integers(1, 256, (3, 400), np.uint8).repeat(24, axis=1)
    size, encoder = frames.shape[1], PatchEncoder(frames.shape[1], 3, most_scenes=1)
    (block,), content = encoder.encode(frames), encoder.dictionary()
    decoded, met = naive_decode(block, content, size)
    assert "many fills" in met
    assert decoded == decode([block], content, size, 3) == frames.tobytes()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_forged_record_writes_only_inside_its_frame(is_old):
    rng, size = np.random.default_rng(0), 48 * 48
    packed = PackedFile(Path(__file__).parents[1] / f"stored/packed/v{3 if is_old else 4}.packed")
    blocks, dictionary = list(packed._blocks()), PatchDictionary(packed.dictionary(), size)
    applier, skip = (apply_old, skip_to_old_scene) if is_old else (apply, skip_to_scene)
    memory, outcomes = np.full(size + (1 << 17), 0xA5, np.uint8), set()
    for _ in range(3000):
        sound = blocks[rng.integers(len(blocks))]
        block = np.frombuffer(bytearray(sound + bytes(16)), np.uint8)
        reach = min(rng.choice([4, 12, 60]), len(sound))
        block[rng.integers(reach, size=2)] = rng.integers(256, size=2)
        start, end = block.ctypes.data, block.ctypes.data + len(sound)
        following = applier(start, end, memory.ctypes.data + 64, size, dictionary)
        assert following == 0 or start < following <= end
        first, needed = skip(start, end, 3)
        assert start <= first < end and 1 <= needed <= 3
        outcomes.add(following == 0)
    assert outcomes == {False, True}
    assert (memory[:64] == 0xA5).all() and (memory[64 + size :] == 0xA5).all()


@pytest.mark.parametrize(
    ("record", "is_sound"),
    [
        ([2, 1, 0], True),
        ([2, 1, 1], False),  # a scene past the last
        ([1, 0], False),  # no scene, and no frame before
        ([0], False),
        ([3, 1, 0], False),  # longer than its block
        ([3, 1, 0, 0], False),  # a byte to spare
        ([255, 2, 0, 0, 1, 0], True),
        ([7, 5, 0, 1, 0, 0, 9, 7], True),
        ([7, 5, 0, 2, 0, 0, 9, 7], False),  # one of two fills
        ([4, 17, 0, 0x03, 0], True),
        ([4, 17, 0, 0x04, 0], False),  # words past the dictionary's room, which is 64
        ([5, 17, 0, 0x03, 1, 0], False),  # a token of 9 bits in one byte
        ([6, 17, 0, 0x03, 1, 0xFF, 1], True),  # a jump to the last of the 64 words
        ([7, 17, 0, 0x03, 2, 0xFF, 3, 0], False),  # and one word further
        ([8, 17, 0, 0x03, 3, 0xFF, 1, 4, 0], False),
        ([6, 9, 0, 1, 63, 0x80, 7], True),  # a literal in the last byte
        ([6, 9, 0, 1, 64, 0x80, 7], False),  # and one word further
        ([6, 9, 0, 1, 63, 0x81, 7], False),  # one of two new bytes
        ([3, 2, 0, 0], False),  # no zstd frame
    ],
)
def test_an_impossible_record_is_refused(record, is_sound):
    dictionary = PatchDictionary((1).to_bytes(8, "little") + bytes(512), 512)
    block, frame = np.array(record + [0] * 16, np.uint8), np.empty(512, np.uint8)
    start, end = block.ctypes.data, block.ctypes.data + len(record)
    assert apply(start, end, frame.ctypes.data, 512, dictionary) == end * is_sound


@pytest.mark.parametrize(
    ("record", "is_sound"),
    [
        ([0x83, 0, 0, 0], True),
        ([0x83, 1, 0, 0], False),  # a scene past the last
        ([0x84, 0, 0, 0], False),  # words past the dictionary's room, which is 64
        ([0x03, 0, 0], False),  # no scene, and no frame before
        ([0x83, 0, 1, 0, 0], False),  # a token of 9 bits in one byte
        ([0x83, 0, 0, 1, 0, 0, 0, 0, 0], False),  # five bytes of a literal
        ([0xFF, 1, 0, 0, 9, 7, 0x83, 0, 0, 0], True),
        ([0xFF, 2, 0, 0, 9, 7, 0x83, 0, 0, 0], False),  # fills, and nothing after them
        ([0xFF, 0, 0xFF, 0, 0, 0], False),  # fills twice
        ([0xFF], False),
        ([0x83, 0, 1, 0, 0xFF, 1], True),  # a jump to the last of the 64 words
        ([0x83, 0, 2, 0, 0xFF, 3, 0], False),  # and one word further
        ([0x83, 0, 3, 0, 0xFF, 1, 4, 0], False),
    ],
)
def test_an_old_record_that_would_read_out_of_bounds_is_refused(record, is_sound):
    dictionary = PatchDictionary((1).to_bytes(8, "little") + bytes(512), 512)
    block, frame = np.array(record + [0] * 8, np.uint8), np.empty(512, np.uint8)
    start, end = block.ctypes.data, block.ctypes.data + len(record)
    assert apply_old(start, end, frame.ctypes.data, 512, dictionary) == end * is_sound


@pytest.mark.parametrize(
    ("skip", "scene", "change"),
    [
        (skip_to_scene, [2, 1, 0], [6, 4, 1, 0, 0, 9, 7]),
        (skip_to_scene, [3, 2, 0, 0], [1, 0]),
        (skip_to_old_scene, [0x83, 0, 0, 0], [0xFF, 1, 0, 0, 9, 7, 0x03, 0, 0]),
    ],
)
def test_only_the_records_since_the_last_scene_are_needed(skip, scene, change):
    block = np.array(scene + change + scene + change + [0] * 16, np.uint8)
    start, end = block.ctypes.data, block.ctypes.data + len(block) - 16
    third = start + len(scene + change)
    found = [skip(start, end, count) for count in (1, 2, 3, 4)]
    assert found == [(start, 1), (start, 2), (third, 1), (third, 2)]


@pytest.mark.parametrize("content", [b"", bytes(12), (2).to_bytes(8, "little") + bytes(512)])
def test_a_dictionary_of_an_impossible_size_is_refused(content):
    with pytest.raises(ValueError, match="does not match"):
        PatchDictionary(content, 512)


@pytest.mark.parametrize("size", [1, 31, 255, 256, 257, 4096, 70_001, 16 << 20])
def test_the_checksum_is_zlibs(size):
    for data in (np.full(size, 255, np.uint8), np.random.default_rng(0).bytes(size)):
        data = np.frombuffer(data, np.uint8)
        assert adler32(data.ctypes.data, size, 65_520) == zlib.adler32(data, 65_520)


@pytest.fixture(scope="module")
def mixed_store(tmp_path_factory):
    """Patches with a short last block, zstd, memory, and patches again."""
    folder, frames = tmp_path_factory.mktemp("mixed"), storm(2000)
    arrays = np.split(frames, [1003, 1020, 1100])
    storages = ("packed", "packed", "memory", "packed")
    files = [stored(folder / f"{n}.gz", arrays[n], kind) for n, kind in enumerate(storages)]
    assert [file.placement().patched for file in files] == [True, False, False, True]
    return FrameStore(files, np.array([0, 1003, 1020, 1100])), frames


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 6)),
    around=st.sampled_from([0, 100, 1003, 1020, 1100, 1999]),
    spread=st.sampled_from([3, 12, 2000]),
    threads=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_frames_come_right_in_any_order(mixed_store, shape, around, spread, threads, seed):
    store, frames = mixed_store
    indices = (around + np.random.default_rng(seed).integers(-spread, spread, shape)).clip(-1, 1999)
    naive = np.where(indices[..., None, None] < 0, 0, frames[indices])
    assert np.array_equal(store.stacks(indices, channels_first=True, threads=threads), naive)


@pytest.mark.parametrize(("game", "times_gzip"), [("Robotank", 1.0), ("Pong", 1.0)])
def test_the_emulators_frames_are_patched_and_small(tmp_path, game, times_gzip):
    record(tmp_path / "play", game, steps=2500)
    with gzip.open(tmp_path / "play/replay_logs/$store$_observation_ckpt.0.gz") as file:
        frames = np.load(file)
    file = stored(tmp_path / "frames.gz", frames)
    order = np.random.default_rng(0).permutation(len(frames))
    assert np.array_equal(FrameStore([file], np.array([0])).read(order), frames[order])
    assert file.file.description.codec == "patches"
    assert file.file.path.stat().st_size <= times_gzip * file.source.size()
    assert file.file.content_checksum() == zlib.crc32(frames)


def test_a_repair_by_another_thread_never_mixes_two_files(tmp_path, monkeypatch):
    frames, load = arcade(900), dictionaries.load_dictionary
    file = stored(tmp_path / "frames.gz", frames)

    def load_during_a_repair(packed):
        file.file = cache.ensure_packed(stored(tmp_path / "other.gz", 255 - frames).source)
        file._stamp = None
        return load(packed)

    monkeypatch.setattr(dictionaries, "load_dictionary", load_during_a_repair)
    assert np.array_equal(FrameStore([file], np.array([0])).read(np.arange(900)), frames)


def test_a_flipped_bit_in_patches_is_noticed_and_mended(tmp_path):
    frames, rng = horizon(900), np.random.default_rng(0)
    source = stored(tmp_path / "frames.gz", frames).source
    packed = cache.ensure_packed(source)
    description, sound = packed.description, packed.path.read_bytes()
    assert description.codec == "patches"
    index = description.index_offset
    parts = [(12, description.dictionary[0]), (description.dictionary[0], description.blanks[0])]
    for start, stop in [*parts, (index, index + 8 * description.blocks)] * 10:
        packed.path.unlink()
        packed.path.write_bytes(sound)
        flip_bit(packed.path, int(rng.integers(start, stop)), int(rng.integers(8)))
        store = FrameStore([PackedFrames(source, description.header)], np.array([0]))
        with pytest.warns(DatasetWarning, match="is damaged"):
            assert np.array_equal(store.read(np.arange(len(frames))), frames)


@pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="this run already has the checks")
def test_the_tests_of_frames_also_pass_with_every_index_checked():
    files = [__file__, "tests/storage/test_frame_store.py"]
    done = python("-m", "pytest", "--quiet", *files, cwd=ROOT, NUMBA_BOUNDSCHECK="1")
    assert done.returncode == 0, done.stdout
