"""Seeded mutations of checkpoints and packed files: no crash, no hang, no silent misread.

OFFLINE_REPLAY_FUZZ_ROUNDS lengthens the run, and `pytest -s` shows the counts.
"""

import collections
import contextlib
import dataclasses
import faulthandler
import gzip
import io
import json
import os
import pickle
import random
import re
import sys
import zlib

import numpy as np
import pytest

from offline_replay import DatasetError, UsageError, open_dataset
from offline_replay.datasets.inspection.summary import as_json, summarise
from offline_replay.datasets.inspection.verifying import verify_checkpoint
from offline_replay.errors import CacheError
from offline_replay.replay.episodes.standalone import pack_standalone
from offline_replay.storage import cache
from offline_replay.storage.formats.discovery import find_checkpoints
from offline_replay.storage.formats.index_set import read_index_set
from offline_replay.storage.formats.layouts.registry import read_array
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.metadata import Metadata
from offline_replay.storage.packed_file import PackedFile
from offline_replay.storage.standalone_file import StandaloneFile
from tests.handmade import assert_holds, npy_bytes, write_log
from tests.storage.scenes import arcade

ROUNDS = int(os.environ.get("OFFLINE_REPLAY_FUZZ_ROUNDS", "3000"))
EDGES = [0, 1, -1, 2, 3, 58, 59, 60, 255, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]

pytestmark = [
    pytest.mark.filterwarnings("ignore::offline_replay.DatasetWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning:offline_replay"),
    pytest.mark.usefixtures("cache_dir"),
]


def mutate(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Headers and trailers are small, and where most parsing happens.
        low, high = within or rng.choice([(0, 80), (len(data) - 40, len(data)), (0, len(data))])
        at, span = max(0, min(rng.randint(low, high), len(data) - 1)), rng.choice([1, 2, 4, 8, 50])
        kind = rng.randrange(9)
        if kind < 2 and data:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 2:
            data[at : at + span] = rng.randbytes(span)
        elif kind == 3:
            data[at : at + span] = rng.choice([b"\0", b"\xff"]) * span
        elif kind == 4:
            del data[at : at + rng.choice([span, len(data)])]
        elif kind == 5:
            other = rng.randint(0, len(data))
            data[at : at + rng.choice([0, span])] = data[other : other + span]
        elif kind == 6:
            data[at : at + 8] = rng.choice(EDGES).to_bytes(8, "little", signed=True)
        elif kind == 7:
            data[at : at + 1] = bytes([rng.choice(b"0123456789(),'L-<>|iufb ")])
        elif numbers := list(re.finditer(rb"[0-9]+", data[:400])):
            number = rng.choice(numbers)
            data[number.start() : number.end()] = b"%d" % rng.choice(EDGES)
    return bytes(data)


def run_rounds(name, one_round, expected, rounds=ROUNDS // 10):
    """`expected` outcomes must all occur, or the mutations have stopped reaching them."""
    outcomes = collections.Counter()
    try:
        for seed in range(rounds):
            if seed % 100 == 0:  # Only a watchdog thread can end a hang in compiled code.
                faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
            outcomes[one_round(random.Random(f"{name} {seed}"))] += 1
    except BaseException:
        print(f"{name}: round {seed} failed")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(f"\n{name}: {dict(outcomes)}")
    assert outcomes.keys() >= expected


def rewrite(path, content):
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is truncated and written.
    path.write_bytes(content)


@contextlib.contextmanager
def replaced(path, content):
    original = path.read_bytes()
    rewrite(path, content)
    yield
    rewrite(path, original)


def test_damage_to_stored_bytes_never_changes_the_data(tmp_path):
    log = write_log(tmp_path, timeouts=[1])
    paths = sorted(tmp_path.iterdir())

    def one_round(rng):
        path = rng.choice(paths)
        with replaced(path, mutate(path.read_bytes(), rng)):
            problems = verify_checkpoint(*find_checkpoints(tmp_path)).problems
            try:
                assert_holds(
                    open_dataset(tmp_path, storage=rng.choice(["packed", "memory"])), [log]
                )
            except DatasetError as error:
                assert {problem.path for problem in problems} == {error.path} == {str(path)}
                return "refused"
            assert not problems
            return "read exactly"

    run_rounds("stored bytes", one_round, {"refused", "read exactly"})


def _layouts(root):
    """Dopamine's before and after it wraps, ours, flat files with and without flags, shards."""
    write_log(root / "fresh", timeouts=[1])
    wrapped = write_log(root / "wrapped", spare=0)
    for name in ("observation", "action", "reward", "terminal"):
        wrapped.store(name, np.roll(wrapped.arrays[name], 20, axis=0))
    wrapped.store("add_count", 53 + 20)
    wrapped.store("invalid_range", np.arange(19, 24))
    ours = write_log(root / "ours", timeouts=[1])
    metadata = Metadata(num_actions=4, cut_starts=(15,), cut_ends=(11,), rewards_clipped=True)
    (ours.folder / "metadata_ckpt.0.json").write_text(metadata.to_json())
    names = {"flat": "{}_0.gz", "bare": "{}_0.gz", "shards": "{}-0.npy.gz"}
    for layout, pattern in names.items():
        (root / layout).mkdir()
        for name in ("observation", "action", "reward", "terminal")[: 2 if layout == "bare" else 4]:
            stem = name[:3] if (layout, name) == ("shards", "observation") else name
            (root / layout / pattern.format(stem)).write_bytes(ours.path(name).read_bytes())
    return sorted(root.glob("*/*"))


def _other_array(content, rng):
    """A well-formed file of an unexpected dtype, shape or value."""
    array = np.load(io.BytesIO(content))
    with np.errstate(all="ignore"):
        array = array.astype(rng.choice([array.dtype, "?", "i1", "u8", ">i2", "f2", "f8"]))
        for _ in range(rng.randrange(3)):
            value = rng.choice([*EDGES, np.nan, 1e308])
            array.reshape(-1)[rng.randrange(array.size)] = np.array(value).astype(array.dtype)
    forms = [array, array, array[..., None], np.stack([array] * 2, -1), array.ravel()[:1], array.T]
    return npy_bytes(rng.choice([*forms, array.ravel()[:0], array.ravel()[0], array * False]))


def test_any_content_gives_an_answer_or_a_clear_error(tmp_path):
    paths = _layouts(tmp_path)

    def one_round(rng):
        path = rng.choice(paths)
        content = (
            path.read_bytes() if path.suffix == ".json" else gzip.decompress(path.read_bytes())
        )
        reshape = content.startswith(b"\x93NUMPY") and rng.random() < 0.6
        with np.errstate(all="ignore"):
            content = _other_array(content, rng) if reshape else mutate(content, rng)
        with replaced(path, gzip.compress(content, 1)):
            found = find_checkpoints(path.parent)
            problems = verify_checkpoint(*found).problems
            (summary,) = summarise(found)
            json.dumps(as_json([summary]), allow_nan=False)
            try:
                dataset = open_dataset(path.parent, storage=rng.choice(["packed", "memory"]))
                frames = [episode.observations for episode in dataset.episodes]
            except DatasetError:
                assert problems
                return "refused"
            assert sum(map(len, frames)) == len(dataset) == summary.steps
            assert sum(summary.action_counts or [len(dataset)]) == len(dataset)
            with contextlib.suppress(DatasetError):  # there may be nothing to sample
                dataset.transitions().sample(4)
            return "read, and verify objects" if problems else "read"

    run_rounds("content", one_round, {"refused", "read", "read, and verify objects"})


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_an_array_that_we_accept_is_what_numpy_reads(tmp_path):
    arrays = [np.array(7), np.arange(12, dtype=">i4"), np.arange(24.0).reshape(2, 3, 4).T]
    contents = [npy_bytes(array, version) for array in arrays for version in ((1, 0), (2, 0))]

    def one_round(rng):
        content = mutate(rng.choice(contents), rng)
        rewrite(tmp_path / "array", content)
        try:
            ours = read_array(Location.parse(tmp_path / "array"))
        except DatasetError:
            return "refused"
        theirs = np.load(io.BytesIO(content))
        assert ours.shape == theirs.shape
        assert ours.tobytes() == theirs.astype(theirs.dtype.newbyteorder("=")).tobytes()
        return "agrees"

    run_rounds("npy", one_round, {"refused", "agrees"}, ROUNDS)


@pytest.mark.filterwarnings("ignore:invalid .*escape")
def test_a_set_that_we_accept_is_what_pickle_reads(tmp_path):
    class Kind:  # NumPy's own dtype trusts its pickled state, so it is kept away from mutants
        def __init__(self, code, *_):
            self.code, self.order = code, "<"

        def __setstate__(self, state):
            self.order = ">" if state[1] == ">" else "<"

    class Reference(pickle._Unpickler):
        def find_class(self, module, name):
            def scalar(kind, data):
                return np.frombuffer(data, kind.order + kind.code).item()

            return {"set": set, "dtype": Kind, "scalar": scalar, "encode": str.encode}[name]

    sets = [{3, 300, 70_000}, set(np.array([3, 300, 70_000]))]
    contents = [pickle.dumps(numbers, protocol) for numbers in sets for protocol in (0, 2, 3, 4)]

    def one_round(rng):
        content = mutate(rng.choice(contents), rng)
        rewrite(tmp_path / "set", content)
        try:
            ours = read_index_set(Location.parse(tmp_path / "set"), 100)
        except DatasetError:
            return "refused"
        try:
            theirs = Reference(io.BytesIO(content)).load()
        except Exception:  # a wrong frame length or protocol number, which change no value
            assert all(type(number) is int for number in ours)
            return "only we read it"
        assert ours == theirs
        return "agrees"

    run_rounds("pickle", one_round, {"refused", "agrees"}, ROUNDS)


@pytest.mark.parametrize("codec", ["zstd", "patches"])
def test_a_mutated_packed_file_never_gives_a_wrong_frame(tmp_path, codec):
    if codec == "zstd":
        log = write_log(tmp_path, lengths=(30, 50, 40), shape=(23, 25))
    else:
        log = write_log(tmp_path, lengths=(98, 98, 98), shape=(48, 48))
        log.set_rows("observation", slice(303), arcade(303))
    packed = cache.ensure_packed(Location.parse(log.path("observation")))
    path, sound, description = packed.path, packed.path.read_bytes(), packed.description
    assert packed.dictionary() and description.codec == codec
    fields, index = dataclasses.asdict(description), description.index_offset
    edges = [0, 12, description.dictionary[0], description.blanks[0], index]
    edges += [index + 8 * (description.blocks + 1), len(sound)]

    def with_a_false_description(rng):
        """Its checksum is right, so only the checks behind that one stand in the way."""
        name, value = rng.choice(list(fields)), rng.choice([*EDGES, None, "O", "<f4", [], 1.5])
        if isinstance(fields[name], list) and rng.random() < 0.8:
            value, part = list(fields[name]), value
            value[rng.randrange(len(value))] = part
        file = io.BytesIO()
        dataclasses.replace(description, **{name: value}).write(file)
        return sound[: edges[-2]] + file.getvalue()

    def one_round(rng):
        part = rng.randrange(len(edges))
        is_forged = part == len(edges) - 1
        if is_forged:
            rewrite(path, with_a_false_description(rng))
        else:
            rewrite(path, mutate(sound, rng, edges[part:][:2]))
        try:
            PackedFile(path).check()
            outcome = "harmless"
        except CacheError:
            outcome = "noticed"
        try:
            assert_holds(open_dataset(tmp_path), [log])
        except DatasetError:
            assert is_forged
            return "refused"
        return f"{outcome}, and read exactly"

    run_rounds("packed file", one_round, {"noticed, and read exactly"})


def test_a_mutated_standalone_file_never_gives_wrong_data(tmp_path):
    log = write_log(tmp_path / "logs", timeouts=[1])
    path = pack_standalone(*find_checkpoints(log.folder), tmp_path / "copy")
    sound, whole = path.read_bytes(), StandaloneFile(Location.parse(path))
    description, start = whole.description, len(whole.description.to_bytes())
    episodes = whole.part("episodes").tobytes()
    del whole

    def forged(rng):
        """Its checksums are right, so only the checks behind those stand in the way."""
        fields, body = json.loads(json.dumps(vars(description))), sound[start:]
        if rng.random() < 0.4:
            table = mutate(episodes, rng, (0, len(episodes)))[: len(episodes)].ljust(len(episodes))
            body = table + body[len(table) :]
            fields["parts"]["episodes"][1] = zlib.crc32(body[: len(table) + -len(table) % 64])
        else:
            holder, key = fields, rng.choice(list(fields))
            while holder[key] and isinstance(holder[key], list | dict) and rng.random() < 0.85:
                holder = holder[key]
                key = rng.choice(list(holder if isinstance(holder, dict) else range(len(holder))))
            holder[key] = rng.choice(
                [*EDGES, None, True, "O", "<f4", "|b1", "{}", [], [9], {}, 1.5]
            )
        return dataclasses.replace(description, **fields).to_bytes() + body

    def one_round(rng):
        is_forged = rng.random() < 0.6
        within = rng.choice([(0, 16), (0, start), (start, len(sound))])
        rewrite(path, forged(rng) if is_forged else mutate(sound, rng, within))
        problems = verify_checkpoint(*find_checkpoints(path)).problems
        assert is_forged or bool(problems) == (path.read_bytes() != sound)
        json.dumps(as_json(summarise(find_checkpoints(path))))
        try:
            dataset = open_dataset(path, storage=rng.choice(["packed", "memory"]))
            if not is_forged:
                assert_holds(dataset, [log])
                return "read exactly"
            with contextlib.suppress(UsageError):  # it may claim to hold no transition
                dataset.transitions()[:]
            return "possible"
        except DatasetError as error:
            assert problems and error.path == str(path)
            return "refused"

    run_rounds("standalone file", one_round, {"refused", "possible", "read exactly"})
