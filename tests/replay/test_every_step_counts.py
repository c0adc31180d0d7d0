"""No terminal, reward or value is lost or changed, and nothing comes from outside a selection."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_replay import DatasetError, ReplayWriter, export, open_dataset
from tests.stock_logs import plans, write

EPISODES = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6)


def numbered(folder, episodes, stack_size=1, **options):
    """Step n, from 1, has the observation n and the reward n."""
    steps = np.arange(1, sum(length for length, _ in episodes) + 1)
    parts = np.split(steps, np.cumsum([length for length, _ in episodes])[:-1])
    with ReplayWriter(folder, stack_size=stack_size, **options) as writer:
        for part, (_, terminated) in zip(parts, episodes, strict=True):
            writer.add_episode(part[:, None].astype("f4"), part % 3, part, terminated=terminated)
    return parts


@pytest.mark.filterwarnings("ignore:The game is not known")
@settings(max_examples=80)
@given(EPISODES, st.integers(1, 4), st.integers(1, 12), st.integers(5, 40), st.data())
def test_each_terminal_and_reward_can_be_sampled(
    tmp_path_factory, episodes, stack, horizon, rows, data
):
    folder, episodes = tmp_path_factory.mktemp("logs"), [*episodes, (2, True)]
    parts = numbered(folder / "in", episodes, data.draw(st.integers(1, 4)), rows_per_suffix=rows)
    dataset = open_dataset(folder / "in")
    options = data.draw(
        st.sampled_from(
            [None, {}, {"rows_per_suffix": 15}, {"stack_size": 2}, {"format": "packed"}]
        )
        | st.builds(dict, format=st.just("shards"), shards=st.integers(1, len(episodes)))
    )
    if options is not None:
        dataset = open_dataset(export(dataset, folder / "out", **options))
    batch = dataset.transitions(stack, horizon, gamma=1)[:]
    found = zip(batch.state[:, 0, -1], batch.reward, batch.terminal, strict=True)
    assert list(found) == [
        (part[step], part[step : step + horizon].sum(), step + horizon >= len(part))
        for part, (_, terminated) in zip(parts, episodes, strict=True)
        for step in range(len(part))
        if terminated or step + horizon < len(part)
    ]


@settings(max_examples=100)
@given(plans(), st.integers(1, 4), st.integers(1, 5), st.data())
def test_a_selection_of_a_ring_gives_its_own_steps_only(
    tmp_path_factory, plan, stack, horizon, data
):
    folder = tmp_path_factory.mktemp("logs")
    played, whole = write(plan, folder), open_dataset(folder)
    kept = data.draw(st.lists(st.booleans(), min_size=len(played), max_size=len(played)))
    chosen = {episode for episode, keep in zip(whole.episodes, kept, strict=True) if keep}
    try:
        source = whole.filter(chosen.__contains__).transitions(stack, horizon, gamma=1)
    except DatasetError:
        assert not any(
            k and e.terminated and e.has_start for e, k in zip(played, kept, strict=True)
        )
        return
    for number, episode in enumerate(played):
        valid = source.is_valid(episode.slots)
        assert kept[number] or not valid.any()
        is_followed = number + 1 < len(played) and kept[number + 1]
        for step in np.flatnonzero(valid):
            got, arrival = source.at([episode.slots[step]]), min(step + horizon, len(episode))
            following, next_step = episode, arrival
            if arrival == len(episode) and is_followed and stack == plan.stack_size == 1:
                following, next_step = played[number + 1], 0  # as Dopamine does
            assert np.array_equal(got.state[0], episode.stack(step, stack))
            assert np.array_equal(got.next_state[0], following.stack(next_step, stack))
            assert got.reward[0] == episode.rewards[step:arrival].sum()
            assert got.next_action[0] == np.append(following.actions, 0)[next_step]
            assert got.next_reward[0] == np.append(following.rewards, 0)[next_step]


def two_suffixes(folder, *values):
    for value in values:
        with ReplayWriter(folder, stack_size=1) as writer:
            writer.add(np.ones(2, "f4"), 1, 0.0, True, tag=value)
    return folder


@pytest.mark.parametrize(
    "values",
    [
        (np.uint64(0), np.uint64(2**63 + 12345)),
        (np.int64(7), np.uint64(2**64 - 1)),
        (np.int64(-(2**62) - 1), np.uint64(2**62 + 1)),
        (np.uint32(2**32 - 1), np.int32(-1)),
        (np.int64(2**53), np.float32(0.5)),
        (np.float16(3), np.float16(0.1)),
        (np.True_, np.False_),
    ],
)
def test_values_of_any_types_come_through_unchanged(values, tmp_path):
    dataset, expected = open_dataset(two_suffixes(tmp_path, *values)), [v.item() for v in values]
    assert [episode.extras["tag"].item() for episode in dataset.episodes] == expected
    for source in (dataset.transitions(1), dataset.states(1), dataset.sequences(1, 1)):
        assert source[:].tag.ravel().tolist() == expected


@pytest.mark.parametrize("values", [(np.int64(-1), np.uint64(2**63)), (np.int64(2**53 + 1), 0.5)])
def test_values_that_no_one_type_holds_are_refused(values, tmp_path):
    with pytest.raises(DatasetError, match="no one type holds"):
        open_dataset(two_suffixes(tmp_path, *values))


@pytest.mark.parametrize("dtype", [bool, "u1", "i4", "f2"])
def test_rewards_of_any_type_are_clipped_and_discounted(dtype, tmp_path):
    with ReplayWriter(tmp_path, stack_size=1, dtypes={"reward": dtype}) as writer:
        writer.add_episode(np.ones((3, 2), "f4"), np.ones(3, int), np.full(3, 2).astype(dtype))
    dataset = open_dataset(tmp_path)
    assert dataset.transitions(1, clip_rewards=True)[:].reward.tolist() == [1, 1, 1]
    assert dataset.transitions(1, 2, 0.5, clip_rewards=True)[:].reward.tolist() == [1.5, 1.5, 1]
    assert dataset.sequences(3, 1, clip_rewards=True)[0].returns_to_go.tolist() == [3, 2, 1]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_reward_of_minus_zero_is_summed_to_zero_but_kept_as_the_next_reward(dtype, tmp_path):
    with ReplayWriter(tmp_path, stack_size=1, dtypes={"reward": dtype}) as writer:
        writer.add_episode(np.ones((3, 2), "f4"), np.ones(3, int), np.array([-0.0, -0.0, -1]))
    batch = open_dataset(tmp_path).transitions(1)[:]
    assert np.signbit(batch.reward).tolist() == [False, False, True]
    assert np.signbit(batch.next_reward).tolist() == [True, True, False]


def test_games_and_their_ids_follow_a_filter(tmp_path):
    for game in ("Breakout", "Pong", "Qbert"):
        numbered(tmp_path / game, [(3, True)], game=game)
    dataset = open_dataset(tmp_path).filter(lambda episode: episode.game != "Breakout")
    assert dataset.games == ["Pong", "Qbert"]
    assert dataset.states(1)[:].game_id.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("column", [0, 1])
def test_a_saved_state_is_refused_on_other_frames_or_actions(column, tmp_path):
    def written(name, change):
        columns = [np.ones((9, 2), "f4"), np.ones(9, int), np.ones(9)]
        columns[column][4] += change
        with ReplayWriter(tmp_path / name, stack_size=1) as writer:
            writer.add_episode(*columns)
        return open_dataset(tmp_path / name)

    first, same, other = written("a", 0), written("b", 0), written("c", 1)
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    for make in (lambda d: d.states(1).batches(2), lambda d: d.prioritized_transitions()):
        make(same).set_state(state := make(first).get_state())
        with pytest.raises(ValueError, match="other data"):
            make(other).set_state(state)
