"""Small Dopamine checkpoints written with plain NumPy and gzip, and the means to spoil them."""

import dataclasses
import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from offline_replay.cli.main import main

RECORDS = ("add_count", "invalid_range", "episode_end_indices")
PADDING = 3


@dataclasses.dataclass
class Log:
    """One suffix as it is stored, and the episodes that went into it."""

    folder: Path
    suffix: int
    arrays: dict[str, np.ndarray]
    episodes: list[slice]  # rows; the last is cut by the end of the file

    def path(self, name):
        prefix = "" if name in RECORDS else "$store$_"
        return self.folder / f"{prefix}{name}_ckpt.{self.suffix}.gz"

    def store(self, name, value):
        self.write(name, npy_bytes(value))

    def write(self, name, content):
        self.path(name).write_bytes(gzip.compress(content, 1, mtime=0))

    def set_rows(self, name, rows, value):
        self.arrays[name][rows] = value
        self.store(name, self.arrays[name])

    def content(self, name):
        return gzip.decompress(self.path(name).read_bytes())

    def steps(self, name):
        return np.concatenate([self.arrays[name][rows] for rows in self.episodes])


def write_log(
    folder, suffix=0, lengths=(9, 14, 7, 11), shape=(8, 8), seed=None, timeouts=(), spare=6
):
    """A buffer that has not wrapped. With `timeouts`, those episodes end as in Dopamine 4."""
    random = np.random.default_rng(suffix if seed is None else seed)
    ends = np.cumsum([PADDING + length for length in lengths])
    count, rows = int(ends[-1]), int(ends[-1]) + spare
    arrays = {
        "observation": np.zeros((rows, *shape), np.uint8),
        "action": np.zeros(rows, np.int32),
        "reward": np.zeros(rows, np.float32),
        "terminal": np.zeros(rows, np.uint8),
        "add_count": np.array(count),
        "invalid_range": np.arange(count - 1, count + PADDING + 1) % rows,
    }
    episodes = [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    for number, (episode, length) in enumerate(zip(episodes, lengths, strict=True)):
        arrays["observation"][episode] = random.integers(1, 256, (length, *shape), np.uint8)
        arrays["action"][episode] = random.integers(0, 4, length)
        arrays["reward"][episode] = random.integers(-1, 2, length)
        arrays["terminal"][episode.stop - 1] = number not in (*timeouts, len(lengths) - 1)
    log = Log(Path(folder), suffix, arrays, episodes)
    log.folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        log.store(name, array)
    if timeouts:
        log.write("episode_end_indices", pickle.dumps(set(ends[:-1] - 1), 4))
    return log


def write_run(run, suffixes=(0, 1), **options):
    return [write_log(Path(run) / "replay_logs", suffix, **options) for suffix in suffixes]


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(array), version)
    return file.getvalue()


def npy_header(shape, descr="|u1", align=64):
    """A header for any claim. `shape` may be the text itself."""
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % align) + "\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode()


def flip_bit(path, position, bit=0):
    """In place, as a failing disk would."""
    with open(path, "r+b") as file:
        file.seek(position, 0 if position >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1 << bit]))


def assert_holds(dataset, logs):
    """The dataset's episodes are exactly those that went into `logs`."""
    expected = [(log, rows) for log in logs for rows in log.episodes]
    assert len(dataset.episodes) == len(expected)
    for episode, (log, rows) in zip(dataset.episodes, expected, strict=True):
        assert episode.suffix == log.suffix
        assert np.array_equal(episode.observations, log.arrays["observation"][rows])
        assert np.array_equal(episode.actions, log.arrays["action"][rows])
        assert np.array_equal(episode.rewards, log.arrays["reward"][rows])
        assert episode.terminated == log.arrays["terminal"][rows][-1]


def snapshot(folder):
    """Changes if anything under `folder` is written, created or deleted."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def run_verb(capsys, *words):
    """The command line in this process: its exit status, stdout and stderr."""
    capsys.readouterr()
    status = main([str(word) for word in words])
    return (status, *capsys.readouterr())


def start_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, cwd=Path(__file__).parents[1], **pipes)


def run_python(code, *arguments):
    """In a process of its own. Gives stdout, and fails if the code does."""
    with start_python(code, *arguments) as process:
        try:
            out, err = process.communicate(timeout=3600)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    return out
