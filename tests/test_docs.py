"""Runs the examples in the README, the docs and the notebook."""

import json
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import offline_replay
from offline_replay import load_policy, record, sweep, train
from offline_replay.cli.main import COMMANDS, main, parse_arguments
from tests import atari_head_trials as trials
from tests.chance import seed_everything

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHORT_RECORDING = ["--steps=1800", "--rows_per_suffix=600", "--max_steps_per_episode=160"]
SHORT_SCHEDULE = {
    "num_iterations": 1,
    "training_steps": 8,
    "evaluation_steps": 1,
    "max_steps_per_episode": 8,
}
SHORT_TRAINING = [f"--gin_bindings=FixedReplayRunner.{n}={v}" for n, v in SHORT_SCHEDULE.items()]
# Put into the commands, which are otherwise run as they are written.
SHORTENED = {
    "record": SHORT_RECORDING,
    "train": SHORT_TRAINING,
    "online": [flag.replace("FixedReplay", "") for flag in SHORT_TRAINING],
    "sweep": [*SHORT_TRAINING, "--seeds=0"],
    "evaluate": ["--max_steps_per_episode=8"],
}
# Each page gets a new process, forked from one that has imported these and run nothing.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.docs_libraries", "tests.test_docs"])


def blocks(page, language, runnable_only=False):
    found = re.findall(
        rf"^(<!-- (?:not run|file).*\n)?```{language}\n((?s:.*?))^```", page.read_text(), re.M
    )
    return [code for excuse, code in found if not (excuse and runnable_only)]


def commands(page, runnable_only=False):
    lines = "".join(blocks(page, "sh", runnable_only)).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def verbs(page):
    """The package's commands without its name, and the page's own scripts with "python"."""
    ours = (words for words in commands(page, True) if words[0] in ("offline-replay", "python"))
    return [words[words[0] != "python" :] for words in ours]


def shortened(words):
    added = SHORTENED.get(words[0], [])
    if words[0] == "sweep":  # Each run is a process, so one game has to do.
        added = [*added, "--games=" + ("MinAtar/Breakout-v1" if "minatar" in words else "Breakout")]
    replaced = tuple(flag.partition("=")[0] + "=" for flag in added if "gin_bindings" not in flag)
    return [word for word in words if not word.startswith(replaced)] + added


def run_verbs(lines):
    for words in lines:
        assert words[0] != "download", "no test may contact the published address"
        if words[0] == "python":
            offline_replay.train = train_shortly
            run_script(words[1])
        else:
            assert main(shortened(words)) == 0, words


def train_shortly(*arguments, **settings):
    return train(*arguments, **settings | SHORT_SCHEDULE)


def run_script(name):
    sys.argv[:] = [name]
    runpy.run_path(name, run_name="__main__")


def in_new_process(folder, function, argument):
    process = PROCESSES.Process(target=_enter, args=(folder, dict(os.environ), function, argument))
    process.start()
    process.join()
    assert process.exitcode == 0


def _enter(folder, environment, function, argument):
    os.chdir(folder)
    os.environ.update(environment)
    sys.path.insert(0, str(folder))
    multiprocessing.set_start_method(None, force=True)  # as in a user's process
    seed_everything(str(argument))
    function(argument)


def pages_with(content):
    chosen = [page for page in PAGES if content(page)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def makes_the_manuals_data(words):
    return words[0] == "record" and words[1].startswith("data/")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    lines = list(filter(makes_the_manuals_data, verbs(ROOT / "README.md")))
    in_new_process(folder, run_verbs, lines)
    return folder / "data"


@pages_with(lambda page: blocks(page, "python", runnable_only=True))
def test_python_examples_run(page, recordings, tmp_path):
    shutil.copytree(recordings, tmp_path / "data")
    (tmp_path / "examples.py").write_text("\n".join(blocks(page, "python", runnable_only=True)))
    in_new_process(tmp_path, run_script, "examples.py")


@pages_with(verbs)
def test_commands_run(page, recordings, tmp_path, cache_dir):
    shutil.copytree(recordings, tmp_path / "data")
    images = trials.numbered_images(200)
    trial = trials.trial(trials.labels([2, 3, 4, 5] * 50), images, folder="ms_pacman")
    trials.write_zip(tmp_path / "ms_pacman.zip", trial)
    for name, text in re.findall(r"<!-- file: (.*) -->\n```.*\n((?s:.*?))```", page.read_text()):
        (tmp_path / name).write_text(text)
    lines = [words for words in verbs(page) if not makes_the_manuals_data(words)]
    in_new_process(tmp_path, run_verbs, lines)


def run_notebook(path):
    """With less data and shorter runs."""
    offline_replay.record = lambda *given, **more: record(*given, **more | {"steps": 500})
    shorter = SHORT_SCHEDULE | {"seeds": [0]}
    offline_replay.sweep = lambda *given, **more: sweep(*given, **more | shorter)
    names = vars(sys.modules["__main__"])  # as in a kernel
    names["__name__"] = "__main__"
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)

    runs = names["runs"]
    assert [(run.config, run.status) for run in runs] == [
        (config, "trained") for config in ("mine", "dqn", "cql")
    ]
    assert sorted(names["table"].scores.config) == ["cql", "dqn", "mine"]
    assert (
        load_policy(runs[0].folder).action_values(names["data"].states(1)[:2].state).shape[0] == 2
    )


def test_the_notebook_goes_from_recording_to_curves(tmp_path):
    in_new_process(tmp_path, run_notebook, ROOT / "examples/compare_methods.ipynb")


@pages_with(commands)
def test_commands_that_are_not_run_exist_and_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for program, *words in commands(page):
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


def paths_named_in(page):
    """The files and folders of the repository that a page names, in prose or in a command."""
    text = page.read_text()
    paths = re.findall(r"(?<![\w/.-])(?:benchmarks|configs|examples|tests)/[\w/.]*[\w/]", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.([a-z_]+)", text)]
    paths += re.findall(r"`([\w/]+/\w+\.pyi?)`", text)
    if page.name == "development.md":  # Elsewhere, a bare folder is one of the user's.
        paths += re.findall(r"`([\w/]+/)`", text)
    return paths


def test_paths_that_the_manual_names_exist():
    named = {path for page in PAGES for path in paths_named_in(page)}
    assert "dopamine/buffer.py" in named
    folders = (ROOT, ROOT / "offline_replay")
    missing = [path for path in named if not any((folder / path).exists() for folder in folders)]
    assert not missing


def test_the_reference_lists_every_public_name_and_verb():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text())
    assert not {*offline_replay.__all__, *COMMANDS} - {*listed}
