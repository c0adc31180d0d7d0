"""Sampler states, a position, exports and a prioritized run that the first release wrote."""

import json
import shutil
import warnings
from pathlib import Path

import gin
import numpy as np
import pytest

from offline_replay import (
    DatasetWarning,
    FixedReplayBuffer,
    PrioritizedFixedReplayBuffer,
    export,
    open_dataset,
    train,
)
from tests.stored.make_terminal_ends import BUFFER

STORED = Path(__file__).with_name("terminal_ends")
FACTS = json.loads((STORED / "facts.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    yield
    gin.clear_config()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("uniform", FixedReplayBuffer), ("prioritized", PrioritizedFixedReplayBuffer)],
)
def test_a_buffer_goes_on_with_the_batches_it_would_have_drawn(name, kind):
    buffer = kind(**BUFFER)
    buffer.load(name, 0)
    assert [buffer.sample_index_batch(4) for _ in range(3)] == FACTS[name]["next"]


def test_each_priority_stays_with_its_transition():
    buffer, facts = PrioritizedFixedReplayBuffer(**BUFFER), FACTS["prioritized"]
    buffer.load("prioritized", 0)
    assert buffer.get_priority(facts["valid"]).tolist() == facts["priorities"]

    facts = FACTS["sampler"]
    sampler = open_dataset("replay_logs").prioritized_transitions(stack_size=2, update_horizon=2)
    sampler.set_state(facts["state"])
    assert sampler.priorities(facts["updated"]).tolist() == facts["priorities"]


def test_an_iterator_goes_on_from_its_position():
    batches = open_dataset("replay_logs").transitions(2, 2).batches(4, epochs=2, seed=5)
    batches.set_state(FACTS["position"]["state"])
    assert [batch.indices.tolist() for batch in batches] == FACTS["position"]["next"]


@pytest.mark.parametrize(("folder", "steps"), [("export", range(13, 26)), ("shards", range(1, 26))])
def test_an_export_opens_and_can_be_replaced(folder, steps):
    episodes = open_dataset(folder).episodes
    assert all(episode.complete and episode.terminated for episode in episodes)
    assert np.concatenate([e.observations[:, 0] for e in episodes]).tolist() == list(steps)
    export(open_dataset("replay_logs", suffixes=0), folder, overwrite=True)
    assert len(open_dataset(folder)) == 9


def test_a_prioritized_run_goes_on():
    with warnings.catch_warnings():
        # The saved configuration spells out defaults, which the first command left unbound.
        warnings.filterwarnings("ignore", "Resuming", DatasetWarning)
        results = train("run", "run/config.gin", num_iterations=2)
    assert [entry.updates for entry in results.iterations] == [3, 6]
