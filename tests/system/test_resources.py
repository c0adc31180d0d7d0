import io
import os
import sys

import pytest
import tqdm

from offline_replay.system import resources
from offline_replay.system.progress import progress_bar


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(own, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert resources.core_count() == cores


@pytest.mark.parametrize(
    ("is_terminal", "drawings"), [(True, range(500, 601)), (False, range(1, 11))]
)
def test_ten_minutes_of_progress_flood_no_log(is_terminal, drawings, monkeypatch):
    stream, now = io.StringIO(), 0
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", lambda: now)
    with progress_bar("Working", 600, "step") as bar:
        for _ in range(600):
            now += 1
            bar.update()
    assert stream.getvalue().count("Working") in drawings
