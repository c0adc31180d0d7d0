"""Other replay buffers, filled with the same episodes. Each gives a call that samples a batch."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_replay import Dataset

Sample = Callable[[int], Any]


def dopamine_jax(dataset: Dataset, horizon: int, compress: bool) -> Sample:
    from dopamine.jax.replay_memory import accumulator, elements, replay_buffer, samplers

    buffer = replay_buffer.ReplayBuffer(
        accumulator.TransitionAccumulator(stack_size=4, update_horizon=horizon, gamma=0.99),
        samplers.UniformSamplingDistribution(seed=0),
        batch_size=32,
        max_capacity=len(dataset),
        compress=compress,
    )
    for episode in dataset.episodes:
        rows = zip(episode.observations, episode.actions, episode.rewards, strict=True)
        for step, row in enumerate(rows):
            last = step == len(episode) - 1
            buffer.add(elements.TransitionElement(*row, last and episode.terminated, last))
    return buffer.sample


def d3rlpy(dataset: Dataset) -> Sample:
    """It stacks frames at horizon 1 only, and always gives float32 with channels first."""
    import structlog
    from d3rlpy import dataset as d3

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))

    episodes = [
        d3.Episode(e.observations[:, None], e.actions[:, None], e.rewards[:, None], e.terminated)
        for e in dataset.episodes
    ]
    picker = d3.FrameStackTransitionPicker(n_frames=4)
    buffer = d3.ReplayBuffer(d3.InfiniteBuffer(), transition_picker=picker, episodes=episodes)
    return buffer.sample_transition_batch


def cpprb(dataset: Dataset) -> Sample:
    """It holds each frame once at horizon 1 only, and gives strided views, made contiguous here."""
    from cpprb import ReplayBuffer

    columns = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {"dtype": np.int32}}
    buffer = ReplayBuffer(
        len(dataset), columns | {"rew": {}, "done": {}}, next_of="obs", stack_compress="obs"
    )
    for episode in dataset.episodes:
        padded = np.pad(episode.observations, [(3, 1), (0, 0), (0, 0)])
        stacks = np.lib.stride_tricks.sliding_window_view(padded, 4, axis=0)
        for step, (action, reward) in enumerate(zip(episode.actions, episode.rewards, strict=True)):
            done = step == len(episode) - 1
            buffer.add(
                obs=stacks[step], act=action, rew=reward, next_obs=stacks[step + 1], done=done
            )
        buffer.on_episode_end()
    return lambda size: {k: np.ascontiguousarray(v) for k, v in buffer.sample(size).items()}


def plain_sequences(dataset: Dataset, length: int) -> Callable[[Any], tuple[np.ndarray, ...]]:
    """The loader that people write: raw frames in RAM, one window at a time, then collated."""
    episodes = [
        (np.pad(e.observations, [(3, 0), (0, 0), (0, 0)]), e.actions, e.rewards, e.returns_to_go())
        for e in dataset.episodes
        if e.complete
    ]
    windows = [(episode, step) for episode in episodes for step in range(len(episode[1]))]

    def window(position: int) -> list[np.ndarray]:
        (frames, *columns), first = windows[position]
        stop = min(first + length, len(columns[0]))
        stacks = np.stack([frames[first + age : stop + age] for age in range(4)], axis=-1)
        fields = [stacks, *(c[first:stop] for c in columns), np.arange(first, stop)]
        fields.append(np.ones(stop - first, bool))
        missing = first + length - stop
        return [
            np.pad(f, [(0, missing)] + [(0, 0)] * (f.ndim - 1)) if missing else f for f in fields
        ]

    return lambda positions: tuple(map(np.stack, zip(*map(window, positions), strict=True)))
