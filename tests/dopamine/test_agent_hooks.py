"""Stock agents under Dopamine's own runner, in a user's launcher. One process runs every case."""

import json

import pytest

from tests.training.small_runs import SMALL_SCREEN, python, recorded, small_breakout

PLAIN = "WrappedReplayBuffer.wrapped_memory = "
PRIORITIZED = "WrappedPrioritizedReplayBuffer.wrapped_memory = "
OURS = "@FixedReplayBuffer()"
MIXED = (
    "import dopamine.discrete_domains.legacy_networks",
    "import dopamine.discrete_domains.gym_lib",
    "Runner.create_environment_fn = @gym_lib.create_gym_environment",
    "create_gym_environment.environment_name = 'CartPole'",
    "create_gym_environment.version = 'v1'",
    "Runner.training_steps = 20",
    "FixedReplayBuffer.data_dir = %CARTPOLE",
    "FixedReplayBuffer.batch_size = None",
    "OfflineToOnline.fixed_share = 0.25",
    *(
        binding
        for agent, wrapper in [("DQN", ""), ("Rainbow", "Prioritized")]
        for binding in (
            f"{agent}Agent.network = @Cartpole{agent}Network",
            f"{agent}Agent.observation_shape = (4, 1)",
            f"{agent}Agent.observation_dtype = %tf.float32",
            f"{agent}Agent.stack_size = 1",
            f"{agent}Agent.min_replay_history = 0",
            f"Wrapped{wrapper}ReplayBuffer.replay_capacity = 100",
            f"Wrapped{wrapper}ReplayBuffer.batch_size = 4",
        )
    ),
)
CASES = {
    # Rainbow goes first, because building a DQN before it would hide its need for graph mode.
    "rainbow": ("rainbow", PLAIN + OURS, "RainbowAgent.update_horizon = 3"),
    "dqn": ("dqn", PLAIN + OURS, "DQNAgent.gamma = 0.9", "DQNAgent.stack_size = 2"),
    "first": ("dqn", PRIORITIZED + OURS, "DQNAgent.stack_size = 2"),
    "resumed": ("dqn", PRIORITIZED + OURS, "DQNAgent.stack_size = 2", "Runner.num_iterations = 2"),
    "batch_rl": ("dqn", "subclass_runner.agent = @BatchRlStyle"),
    "online": (
        "dqn",
        "WrappedReplayBuffer.replay_capacity = 100",
        "FixedReplayBuffer.data_dir = None",
    ),
    "unseen": ("dqn", "WrappedReplayBuffer.replay_capacity = 100"),
    "gamma": ("dqn", PLAIN + OURS, "FixedReplayBuffer.gamma = 0.5"),
    "horizon": ("rainbow", PRIORITIZED + "@ready_made()", "RainbowAgent.update_horizon = 3"),
    "subclass": ("dqn", "subclass_runner.agent = @BatchRlStyle", "DQNAgent.gamma = 0.9"),
    "batch": ("dqn", PLAIN + "@ready_made()", "WrappedReplayBuffer.batch_size = 8"),
    "discarded": (
        "rainbow",
        PLAIN + "@ready_made()",
        "WrappedPrioritizedReplayBuffer.batch_size = 2",
    ),
    "empty": ("dqn", PLAIN + OURS, "FixedReplayBuffer.data_dir = None"),
    "iqn": ("implicit_quantile", PLAIN + OURS, "RainbowAgent.replay_scheme = 'prioritized'"),
    "mixed_dqn": ("dqn", *MIXED),
    "mixed": ("rainbow", *MIXED),
    "mixed_resumed": ("rainbow", *MIXED, "Runner.num_iterations = 2"),
    "jax": ("jax_rainbow", PLAIN + OURS, "JaxRainbowAgent.update_horizon = 2"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    common = [
        "import gin.tf.external_configurables",
        f"FixedReplayBuffer.data_dir = '{small_breakout(tmp_path_factory.getbasetemp())}'",
        SMALL_SCREEN,
        "DQNAgent.observation_shape = (20, 20)",
        "RainbowAgent.observation_shape = (20, 20)",
        "JaxRainbowAgent.observation_shape = (20, 20)",
        f"CARTPOLE = '{recorded(tmp_path_factory.getbasetemp(), 'CartPole-v1')}'",
        "FixedReplayBuffer.batch_size = 2",
        "create_atari_environment.game_name = 'Breakout'",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 1",
        "Runner.evaluation_steps = 0",
        "Runner.max_steps_per_episode = 5",
    ]
    cases = {
        name: (
            str(folder / {"resumed": "first", "mixed_resumed": "mixed"}.get(name, name)),
            [*common, f"create_agent.agent_name = '{agent}'", *bindings],
        )
        for name, (agent, *bindings) in CASES.items()
    }
    cartpole = recorded(tmp_path_factory.getbasetemp(), "CartPole-v1")
    process = python("-m", "tests.training.own_launcher", json.dumps(cases), folder, cartpole)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "settings", "priorities", "start"),
    [
        ("rainbow", [4, 3, 0.99, 2], True, 0),
        ("dqn", [2, 1, 0.9, 2], False, 0),
        ("resumed", [2, 1, 0.99, 2], False, 1),
        ("batch_rl", [4, 1, 0.99, 2], False, 0),
        ("jax", [4, 2, 0.99, 2], True, 0),
    ],
)
def test_either_binding_trains_any_agent_at_its_settings(
    outcomes, name, settings, priorities, start
):
    expected = {"trained": True, "settings": settings, "priorities": priorities, "start": start}
    assert outcomes[name] == expected


def test_a_tensorflow_agent_takes_its_share_of_fixed_data_and_resumes(outcomes):
    for name in ("mixed_dqn", "mixed", "mixed_resumed"):
        assert outcomes[name]["trained"] and outcomes[name]["is_fixed"] == [True] + [False] * 3
    saved = outcomes["mixed"]["saved"]
    assert saved["played"] >= 20 and saved["fixed"] > 2 and saved["online"] > 2
    assert outcomes["mixed_resumed"]["loaded"] == saved


def test_an_agent_that_skips_its_base_class_makes_its_own_updates(outcomes):
    assert outcomes["foreign"] == {
        "updates": 4,
        "equals_by_hand": True,
        "loads": True,
        "trains_under_dopamines_runner": True,
    }


def test_an_online_agent_is_left_alone(outcomes):
    assert outcomes["online"] == {"online": True, "trained": False}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gamma", "gamma 0.99, but its buffer is bound to 0.5"),
        ("horizon", "update_horizon 3, but its FixedReplayBuffer has 1"),
        ("subclass", "gamma 0.9, but its FixedReplayBuffer has 0.99"),
        ("batch", "batch_size 8, but its FixedReplayBuffer has 2"),
        ("discarded", "keeps no priorities"),
        ("empty", "has no data"),
        ("unseen", "would learn from its own play"),
        ("iqn", "never sets a priority"),
    ],
)
def test_what_dopamine_would_do_silently_is_an_error(outcomes, name, message):
    assert message in outcomes[name]
