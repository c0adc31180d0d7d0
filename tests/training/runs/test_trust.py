"""Opening a run runs only the code that the user trained, or has said that they trust."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

from offline_replay import DQN, DatasetError, load_policy, load_results
from offline_replay.cli.main import main
from offline_replay.training.runs.pickles import dump_bundle, load_bundle, load_objects
from tests.stored.make_two_networks import STATES
from tests.training.small_runs import train_tiny, write_vectors


class Shifted(DQN):
    def action_values(self, network, states, key):
        return 7 + super().action_values(network, states, key)


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust")
    data = write_vectors(folder / "data")
    for name, objective in (("baseline", DQN()), ("own", Shifted())):
        train_tiny(folder / name, data, objective, num_iterations=1, evaluation_episodes=1)
    return folder


def become_another_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_a_strangers_code_waits_for_trust_once(runs, tmp_path, monkeypatch):
    expected = load_policy(runs / "own").action_values(STATES)
    become_another_user(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)  # where the report draws its curves
    load_policy(runs / "baseline")
    assert len(load_results(runs)) == 2 and main(["report", str(runs)]) == 0
    with pytest.raises(DatasetError, match="trust=True"):
        load_policy(runs / "own")
    assert main(["evaluate", str(runs / "own"), "--trust", f"--out_dir={tmp_path}"]) == 0
    np.testing.assert_array_equal(load_policy(runs / "own").action_values(STATES), expected)


def test_a_pickle_that_was_added_or_replaced_never_runs(runs, tmp_path):
    marker = tmp_path / "marker"
    for name in ("baseline", "own"):
        run = shutil.copytree(runs / name, tmp_path / name)
        for file in {run / "checkpoints/0/objects.pickle", *run.rglob("*.pickle")}:
            file.write_bytes(pickle.dumps({"label": Marker(marker)}))
    load_policy(tmp_path / "baseline")
    with pytest.raises(DatasetError, match="trust=True"):
        load_policy(tmp_path / "own")
    assert not marker.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["record"]["settings"]["objective"].update(module="os", name="getpid"),
        lambda fields: fields["record"]["settings"].update(agent=None),
        lambda fields: fields["record"]["settings"]["objective"].update(
            reference="os.getpid", called=True
        ),
        lambda fields: fields["task"].update(name="this:Task-v0"),
    ],
)
def test_a_record_that_names_other_code_needs_trust(runs, tmp_path, change):
    file = shutil.copytree(runs / "baseline", tmp_path / "run") / "checkpoints/0/checkpoint.json"
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))
    with pytest.raises(DatasetError, match="trust=True"):
        load_policy(tmp_path / "run")


def test_an_agents_state_needs_trust_only_if_it_holds_code(tmp_path):
    file = tmp_path / "bundle.pickle"
    file.write_bytes(pickle.dumps({"weights": np.ones(2)}))
    assert load_bundle(file, is_trusted=False)["weights"].tolist() == [1, 1]
    file.write_bytes(pickle.dumps(Marker(tmp_path / "theirs")))
    with pytest.raises(DatasetError, match=r"mkdir.*trust=True"):
        load_bundle(file, is_trusted=False)
    file.write_bytes(dump_bundle(Marker(tmp_path / "own")))
    load_bundle(file, is_trusted=False)
    assert (tmp_path / "own").exists() and not (tmp_path / "theirs").exists()


@pytest.mark.parametrize("name", ["baseline", "own"])
def test_a_pickled_policy_is_whole_without_its_folder(runs, tmp_path, name):
    policy = load_policy(shutil.copytree(runs / name, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    again = pickle.loads(pickle.dumps(policy))
    np.testing.assert_array_equal(again.action_values(STATES), policy.action_values(STATES))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("offline_replay.sampling.dataset", "Dataset"),
        ("offline_replay.training.objectives", "CQL"),
        ("offline_replay.evaluation.policy", "LaterPolicy"),
    ],
)
def test_a_pickle_of_an_earlier_release_finds_a_class_that_has_moved(module, name):
    found = load_objects(f"c{module}\n{name}\n.".encode())
    assert found.__name__ == name and found.__module__ != module
