"""Compiled loops, in a copy of the package that can be edited."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import offline_replay

LOOP = """
from offline_replay.inner import SCALE, inner
from offline_replay.system.compiled import compiled

@compiled
def outer(x):
    return SCALE * inner(x)
"""
INNER = """
from offline_replay.system.compiled import compiled
SCALE = {}

@compiled
def inner(x):
    return x + {}
"""
RUN = "from offline_replay.loop import outer; print(outer(1), len(outer.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    source, copy = Path(offline_replay.__file__).parent, tmp_path / "offline_replay"
    shutil.copytree(
        source / "system", copy / "system", ignore=shutil.ignore_patterns("__pycache__")
    )
    (copy / "__init__.py").touch()
    (copy / "loop.py").write_text(LOOP)
    (copy / "inner.py").write_text(INNER.format(10, 1))
    return copy


def run(package, before=""):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", before + RUN]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_a_loop_is_kept_until_anything_that_it_uses_changes(package):
    assert [run(package), run(package)] == [["20", "0"], ["20", "1"]]
    (package / "inner.py").write_text(INNER.format(30, 2))
    assert run(package) == ["90", "0"]
    assert len(list(package.parent.rglob("loop.outer*.nbi"))) == 1


def test_a_full_or_damaged_cache_only_costs_time(package):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); "
    assert run(package, full) == run(package) == ["20", "0"]
    for file in package.parent.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    assert run(package) == ["20", "0"]
