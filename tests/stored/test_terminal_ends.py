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
def test_a_buffer_goes_on_from_its_generator_and_now_draws_the_last_terminals(name, kind):
    buffers = kind(**BUFFER), kind(**BUFFER)
    for buffer in buffers:
        buffer.load(name, 0)
    drawn, again = (buffer.sample_index_batch(2000) for buffer in buffers)
    steps = np.concatenate([episode.indices for episode in buffer.dataset.episodes])
    assert drawn == again and set(FACTS[name]["valid"]) < set(drawn) == set(steps)


def test_the_released_fingerprint_matches():
    assert open_dataset("replay_logs").has_fingerprint(FACTS["fingerprint"])
    assert not open_dataset("replay_logs", suffixes=0).has_fingerprint(FACTS["fingerprint"])


def test_each_priority_stays_with_its_transition():
    buffer, facts = PrioritizedFixedReplayBuffer(**BUFFER), FACTS["prioritized"]
    buffer.load("prioritized", 0)
    assert buffer.get_priority(facts["valid"]).tolist() == facts["priorities"]

    facts = FACTS["sampler"]
    sampler = open_dataset("replay_logs").prioritized_transitions(stack_size=2, update_horizon=2)
    sampler.set_state(facts["state"])
    assert sampler.priorities(facts["updated"]).tolist() == facts["priorities"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterator_ends_its_epoch_as_it_would_have_and_the_next_has_every_step(prefetch):
    source, state, found = (
        open_dataset("replay_logs").transitions(2, 2),
        FACTS["position"]["state"],
        [],
    )
    for _ in range(10):  # each time from the position that the last iterator saved
        batches = source.batches(4, epochs=2, prefetch=prefetch, seed=5)
        batches.set_state(state)
        found.append(next(batches).indices.tolist())
        state = json.loads(json.dumps(batches.get_state()))
    assert found[:3] == FACTS["position"]["next"][:3] and not list(batches)
    assert sorted(np.concatenate(found[3:])) == source[:].indices.tolist()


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
