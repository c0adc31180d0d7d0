"""Stock agents through `train`. TensorFlow's end eager execution, so they get their own process."""

import json
import pickle

import gin
import jax
import numpy as np
import pytest

from offline_replay import FixedReplayRunner
from offline_replay.errors import DatasetError, DatasetWarning, UsageError
from offline_replay.training.config.gin_files import SHIPPED, load_gin, plain_errors
from offline_replay.training.load_policy import load_policy
from offline_replay.training.policies.evaluate import evaluate
from offline_replay.training.runs.results import read_results
from tests.training.small_runs import (
    BRIEFLY,
    moved,
    python,
    small_breakout,
    train_briefly,
    train_command,
)

# DQN goes last, because building it would hide the need of the others for graph mode.
TENSORFLOW = ["tf_iqn", "tf_rainbow", "tf_dqn"]
JAX = ["jax_dqn", "jax_quantile", "jax_rainbow", "jax_iqn", "jax_full_rainbow"]
PRIORITIZED = {"tf_rainbow", "jax_quantile", "jax_rainbow", "jax_full_rainbow"}
GAME = "atari_lib.create_atari_environment.game_name = 'Breakout'"
USERS = "import tests.training.user_agents"
VECTORS = [
    "JaxDQNAgent.observation_shape = (4, 1)",
    "JaxDQNAgent.stack_size = 1",
    "JaxDQNAgent.network = @ClassicControlDQNNetwork",
    "ClassicControlDQNNetwork.hidden_units = 8",
]
RUN_COMMANDS = """
import json, sys
from offline_replay.cli.main import main
def run(command):
    if command[0] == "online":  # As in a new process.
        sys.modules["gin"].clear_config()
        sys.modules["tensorflow"].compat.v1.reset_default_graph()
    return main(command)
print([run(command) for command in json.loads(sys.argv[1])])
"""


def priorities_changed(run):
    with np.load(run / "checkpoints/1/offline_replay_sampler.1.npz") as state:
        return "priorities" in state and (state["priorities"] != 1).any()


def jax_weights(run, iteration):
    bundle, _ = pickle.loads((run / f"checkpoints/{iteration}/bundle.pickle").read_bytes())
    return {
        f"online/{n}": np.asarray(leaf)
        for n, leaf in enumerate(jax.tree.leaves(bundle["online_params"]))
    }


def tensorflow_weights(run, iteration, is_dopamines=False):
    import tensorflow as tf

    folder = run / "checkpoints" / ("" if is_dopamines else str(iteration))
    reader = tf.train.load_checkpoint(str(folder / f"tf_ckpt-{iteration}"))
    names = reader.get_variable_to_shape_map()
    return {name: reader.get_tensor(name) for name in names if name.endswith("kernel")}


def runner(base_dir, data, files, *bindings):
    load_gin(files.split(), [*BRIEFLY, *bindings])
    with plain_errors():
        return FixedReplayRunner(base_dir, replay_dir=data)


def test_every_stock_config_is_listed_here():
    shipped = {file.stem for file in (SHIPPED / "stock").iterdir()}
    assert shipped == {*TENSORFLOW, *JAX, "online_minatar"}  # tests/play trains the last


def tensorflow_commands(name, run, breakout, cartpole):
    """Each with its exit code. The agent is trained, resumed and evaluated."""
    owner = "DQNAgent" if name == "tf_dqn" else "RainbowAgent"
    sync = f"{owner}.target_update_period = 4"
    command = train_command(run, breakout, f"configs/stock/{name}.gin", GAME, sync)
    yield [*command, "--gin_bindings=FixedReplayRunner.num_iterations=1"], 0
    yield command, 0
    yield ["evaluate", str(run), "--episodes=1"], 0
    if name != "tf_iqn":  # Dopamine has no IQN network for vectors.
        as_bytes = [
            "import dopamine.discrete_domains.legacy_networks",
            f"{owner}.network = @Cartpole{owner.removesuffix('Agent')}Network",
            f"{owner}.observation_shape = (4, 1)",
            f"{owner}.stack_size = 1",
        ]
        as_floats = [*as_bytes, f"{owner}.observation_dtype = %tf.float32"]
        yield train_command(run / "vectors", cartpole, name, *as_bytes), 1
        yield train_command(run / "vectors", cartpole, name, *as_floats), 0
        yield ["evaluate", str(run / "vectors"), "--episodes=1"], 0
        online = [
            *as_floats,
            "import dopamine.discrete_domains.gym_lib",
            "Runner.create_environment_fn = @gym_lib.create_gym_environment",
            "create_gym_environment.environment_name = 'CartPole'",
            "create_gym_environment.version = 'v1'",
            *(f"Runner.{n} = 1" for n in ("num_iterations", "training_steps", "evaluation_steps")),
            *(f"Wrapped{kind}ReplayBuffer.replay_capacity = 99" for kind in ("", "Prioritized")),
            f"create_agent.agent_name = '{name.removeprefix('tf_')}'",
            f"{owner}.optimizer = @tf.train.AdamOptimizer()",
            f"OfflineToOnline.init_checkpoint_dir = '{run / 'vectors'}'",
        ]
        flags = [f"--base_dir={run / 'online'}", "--gin_files=online", "--gin_bindings"]
        yield ["online", *flags, *online], 0


def test_tensorflow_agents(breakout, cartpole, tmp_path):
    steps = [
        s for n in TENSORFLOW for s in tensorflow_commands(n, tmp_path / n, breakout, cartpole)
    ]
    commands, codes = zip(*steps, strict=True)
    process = python("-c", RUN_COMMANDS, json.dumps(commands))
    assert process.stdout.endswith(f"{list(codes)}\n"), process.stderr
    for owner in ("DQNAgent", "RainbowAgent"):
        assert f"{owner}.observation_dtype = %tf.float32" in process.stderr
    assert "TensorFlow trains on the" in process.stdout and "JAX trains" not in process.stdout
    assert process.stdout.count("1 of 2 iterations are done") == len(TENSORFLOW)
    assert process.stdout.count("iteration 1: mean") >= len(TENSORFLOW)
    for name in TENSORFLOW:
        run = tmp_path / name
        if name != "tf_iqn":
            assert moved(*(tensorflow_weights(run / "vectors", n) for n in (0, 1)), "Online")
            started = tensorflow_weights(run / "online", 0, is_dopamines=True)  # before any update
            np.testing.assert_equal(started, tensorflow_weights(run / "vectors", 1))
        before, after = tensorflow_weights(run, 0), tensorflow_weights(run, 1)
        assert moved(before, after, "Online") and moved(before, after, "Target")
        assert [entry.updates for entry in read_results(run).iterations] == [2, 4]
        assert priorities_changed(run) == (name in PRIORITIZED)


@pytest.mark.parametrize("name", JAX)
def test_jax_agent(name, breakout, tmp_path, tmp_path_factory):
    bindings = [GAME]
    if name == "jax_full_rainbow":  # Its noisy and duelling layers have 16 million weights.
        breakout = small_breakout(tmp_path_factory.getbasetemp())
        bindings.append("JaxDQNAgent.observation_shape = (20, 20)")
    # The data is far shorter than min_replay_history, below which stock agents skip training.
    train_briefly(tmp_path, breakout, f"stock/{name}", *bindings)
    before, after = jax_weights(tmp_path, 0), jax_weights(tmp_path, 1)
    # A duelling head's advantages keep their mean, but nearly every array must move.
    assert sum(moved({n: before[n]}, after) for n in before) >= len(before) - 2
    assert priorities_changed(tmp_path) == (name in PRIORITIZED)


def test_a_stock_jax_agent_resumes_starts_from_weights_and_is_evaluated(cartpole, tmp_path):
    arguments = (cartpole, "jax_dqn", *VECTORS)
    train_briefly(tmp_path / "a", *arguments, "FixedReplayRunner.num_iterations = 1")
    train_briefly(tmp_path / "a", *arguments)
    train_briefly(tmp_path / "b", *arguments)
    still = "create_optimizer.learning_rate = 0.0"
    train_briefly(tmp_path / "c", *arguments, still, seed=7, init_checkpoint_dir=tmp_path / "b")
    for other in "bc":
        np.testing.assert_equal(jax_weights(tmp_path / "a", 1), jax_weights(tmp_path / other, 1))
    assert evaluate(load_policy(tmp_path / "a"), episodes=1).scores == [6.0]


def test_a_stock_agent_starts_from_a_checkpoint_of_dopamines_own_runner(cartpole, tmp_path):
    online = ["ReplayBuffer.max_capacity = 9", "ReplayBuffer.batch_size = 2"]
    online += ["create_agent.agent_name = 'jax_dqn'", "JaxDQNAgent.seed = 5"]
    load_gin(["jax_dqn"], [*VECTORS, *online])
    from dopamine.discrete_domains import gym_lib, run_experiment

    stock = run_experiment.Runner(
        str(tmp_path / "online"),
        run_experiment.create_agent,
        lambda: gym_lib.create_gym_environment("CartPole", "v1"),
        num_iterations=1,
        training_steps=1,
        evaluation_steps=0,
    )
    stock.run_experiment()
    still, start = "create_optimizer.learning_rate = 0.0", tmp_path / "online"
    train_briefly(tmp_path / "run", cartpole, "jax_dqn", *VECTORS, still, init_checkpoint_dir=start)
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(stock._agent.online_params)]
    np.testing.assert_equal(list(jax_weights(tmp_path / "run", 1).values()), expected)

    before = set(start.rglob("*"))
    assert (start / "checkpoints/0").is_dir()
    with pytest.raises(DatasetError, match=r"Dopamine's own runner\. Choose another --base_dir"):
        train_briefly(start, cartpole, "jax_dqn", *VECTORS)
    with pytest.raises(DatasetError, match="holds no training checkpoint"):
        load_policy(start)
    assert set(start.rglob("*")) == before


def test_a_subclass_gets_its_own_settings_and_keeps_its_priorities(breakout, tmp_path):
    bindings = [
        USERS,
        "FixedReplayRunner.agent = @CountingRainbow",
        "CountingRainbow.note = 'mine'",
    ]
    built = runner(tmp_path, breakout, "", *bindings)
    built.run_experiment()
    agent, memory = built._agent, built._agent._replay.memory
    assert (agent.note, agent.batches, memory._gamma, memory._update_horizon) == ("mine", 4, 0.5, 2)
    assert priorities_changed(tmp_path)


def test_an_online_gin_file_works_as_it_is(cartpole, tmp_path):
    online = ["create_agent.agent_name = 'jax_dqn'", "ReplayBuffer.max_capacity = 5", *VECTORS]
    online += ["ReplayBuffer.batch_size = 2", "JaxDQNAgent.min_replay_history = 500"]
    online += ["import dopamine.discrete_domains.gym_lib", "create_gym_environment.version = 'v1'"]
    online += ["create_gym_environment.environment_name = 'CartPole'"]
    online += ["Runner.create_environment_fn = @gym_lib.create_gym_environment"]
    online += ["WrappedReplayBuffer.replay_capacity = 5"]
    with pytest.raises(UsageError, match=r"ReplayBuffer\.max_capacity.* no effect"):
        train_briefly(tmp_path / "direct", cartpole, "", *online)
    (tmp_path / "online.gin").write_text("\n".join(online))
    with pytest.warns(DatasetWarning) as caught:
        train_briefly(tmp_path, cartpole, str(tmp_path / "online.gin"))
    (message,) = [str(w.message) for w in caught if w.category is DatasetWarning]
    assert "bind ReplayBuffer.max_capacity, WrappedReplayBuffer.replay_capacity, to" in message
    assert moved(jax_weights(tmp_path, 0), jax_weights(tmp_path, 1))
    saved = (tmp_path / "config.gin").read_text()
    assert "_capacity = 5" not in saved and "\nReplayBuffer.batch_size = 2" in saved


def test_the_batch_size_of_an_older_gin_file_is_used(cartpole, tmp_path):
    load_gin(["dqn", "cartpole"], ["OutOfGraphPrioritizedReplayBuffer.batch_size = 7"])
    assert FixedReplayRunner(tmp_path, replay_dir=cartpole)._agent._replay._batch_size == 7


@pytest.mark.parametrize(
    ("files", "binding", "message"),
    [
        ("dqn cartpole", "DQNAgent.gamma = 0.5", "Replace DQNAgent.gamma with JaxDQNAgent.gamma"),
        ("dqn cartpole", "DQNAgent.target_update_period = 7", "JaxDQNAgent.target_update_period"),
        ("c51 cartpole", "RainbowAgent.num_atoms = 11", "with C51.num_atoms"),
        ("dqn cartpole", "DQNAgent.tf_device = '/cpu:0'", "Remove DQNAgent.tf_device"),
        ("dqn cartpole", "OutOfGraphPrioritizedReplayBuffer.gamma = 0.5", "with JaxDQNAgent.gamma"),
        ("jax_quantile", "JaxDQNAgent.update_horizon = 1", "with JaxQuantileAgent.update_horizon"),
        ("jax_quantile", "JaxDQNAgent.epsilon_eval = 0.5", "with JaxQuantileAgent.epsilon_eval"),
        ("jax_quantile", "OfflineAgent.replay_scheme = 'uniform'", "with JaxQuantileAgent.replay"),
        (
            "jax_rainbow",
            f"{USERS}\nFixedReplayRunner.agent = @CountingRainbow",
            "Remove JaxRainbowAgent.update_horizon, which the agent's code sets",
        ),
    ],
)
def test_a_binding_that_would_be_lost_is_refused(
    breakout, cartpole, tmp_path, files, binding, message
):
    with pytest.raises(UsageError, match=message):
        train_briefly(tmp_path, cartpole if "cartpole" in files else breakout, files, binding)
    assert not (tmp_path / "config.gin").exists()


def test_an_overridden_binding_that_agrees_passes_and_so_does_the_saved_config(breakout, tmp_path):
    agreeing = ["JaxDQNAgent.update_horizon = 3", "JaxDQNAgent.seed = 4"]
    assert runner(tmp_path / "a", breakout, "jax_quantile", *agreeing)._seed == 4
    gin.clear_config()
    again = runner(tmp_path / "b", breakout, str(tmp_path / "a/config.gin"))
    assert (again._agent.update_horizon, again._seed) == (3, 4)


@pytest.mark.parametrize(
    ("files", "bindings", "message"),
    [
        (
            "jax_dqn",
            ["FixedReplayBuffer.gamma = 0.9"],
            "gamma 0.99, but its buffer is bound to 0.9",
        ),
        ("dqn", ["OutOfGraphReplayBuffer.update_horizon = 3"], "update_horizon 1, but"),
        ("jax_rainbow", ["FixedReplayBuffer.stack_size = 2"], "stack_size 4, but"),
        ("dqn", ["FixedReplayBuffer.batch_size = 8"], "batch_size 2, but"),
        ("jax_dqn", ["ReplayBuffer.batch_size = 8"], "bound to both 2 and 8"),
        ("jax_iqn", ["JaxImplicitQuantileAgent.replay_scheme = 'prioritized'"], "never sets a"),
        ("dqn", ["OfflineAgent.replay_scheme = 'prioritised'"], "'uniform' or 'prioritized'"),
        (
            "jax_dqn",
            ["WrappedReplayBuffer.wrapped_memory = @OutOfGraphReplayBuffer()"],
            "never see",
        ),
        ("jax_dqn", ["JaxDQNAgent.observation_shape = (4, 1)"], r"the data has \(84, 84\)"),
    ],
)
def test_what_would_train_wrongly_is_refused(breakout, tmp_path, files, bindings, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(tmp_path, breakout, files, *bindings)


@pytest.mark.parametrize(
    ("agent", "message"), [("NeverTrains", "made no update"), ("SwapsItsBuffer", "never see")]
)
def test_an_agent_that_would_not_learn_from_the_data_is_refused(cartpole, tmp_path, agent, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(
            tmp_path, cartpole, "", USERS, f"FixedReplayRunner.agent = @{agent}", *VECTORS
        )
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(("files", "bindings"), [("jax_dqn", VECTORS), ("dqn cartpole", [])])
def test_priorities_that_nothing_sets_are_refused(cartpole, tmp_path, files, bindings):
    binding = "WrappedReplayBuffer.wrapped_memory = @PrioritizedFixedReplayBuffer()"
    with pytest.raises(UsageError, match=r"set no priority|would set none"):
        train_briefly(tmp_path, cartpole, files, binding, *bindings)
