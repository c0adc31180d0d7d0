"""Runs the examples in the README and the docs."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from offline_replay.cli.main import parse_arguments

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECORD = """
from offline_replay.training.recording import record
for game in ("Breakout", "Pong", "Seaquest"):
    record(f"data/{game}/1", game, steps=4500, rows_per_suffix=1500, max_steps_per_episode=500)
"""


def blocks(page, language, runnable_only=False):
    found = re.findall(
        rf"^(<!-- not run.*\n)?```{language}\n((?s:.*?))^```", page.read_text(), re.M
    )
    return [code for excuse, code in found if not (excuse and runnable_only)]


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language, runnable_only=language == "python")]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    subprocess.run([sys.executable, "-c", RECORD], cwd=folder, check=True)
    return folder / "data"


@pages_with("python")
def test_python_examples_run(page, recordings, tmp_path):
    shutil.copytree(recordings, tmp_path / "data")
    (tmp_path / "examples.py").write_text("\n".join(blocks(page, "python", runnable_only=True)))
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)


@pages_with("sh")
def test_commands_exist_and_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "offline-replay":
            assert parse_arguments(words).verb == words[0]
        elif program == "make":
            assert words[0] in targets


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings
            ]
