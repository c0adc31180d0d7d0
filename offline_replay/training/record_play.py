"""Plays a game or a task, and writes what happened as replay logs."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.envs import played, rom_cache, roms
from offline_replay.envs.atari import AtariGame
from offline_replay.envs.environments import Environment, Task
from offline_replay.envs.playing import RECORDING, Arena, PlayedStep, Rules, require_play_settings
from offline_replay.envs.policies import BreakoutScript
from offline_replay.envs.schedule import Schedule
from offline_replay.envs.spaces import is_discrete
from offline_replay.errors import (
    DatasetError,
    UsageError,
    require_flags,
    require_one_of,
    require_positive,
)
from offline_replay.replay.episodes.corpus import Corpus
from offline_replay.replay.episodes.episode import Episode
from offline_replay.replay.episodes.opening import open_checkpoints
from offline_replay.replay.episodes.selection import Selection
from offline_replay.storage.formats import unfinished
from offline_replay.storage.formats.discovery import checkpoints_in
from offline_replay.storage.formats.location import Location
from offline_replay.storage.formats.writing import publishing
from offline_replay.storage.formats.writing.writer import ReplayWriter
from offline_replay.system.progress import progress_bar
from offline_replay.training.config.tasks import task_environment
from offline_replay.training.load_policy import load_policy
from offline_replay.training.policies.policy import Policy, playing
from offline_replay.training.policies.trained_run import name_of

POLICIES = ("random", "scripted")
_DEFAULT_EPSILON = {"random": 1.0, "scripted": 0.1, "checkpoint": 0.01}
_NUM_ENVS = 4  # Few, because an episode waits in memory until those before it are written.


def record(
    out_dir: str | os.PathLike[str],
    game: str | None = None,
    *,
    policy: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    epsilon: float | None = None,
    steps: int = 100_000,
    seed: int = 0,
    rows_per_suffix: int = 1_000_000,
    max_steps_per_episode: int = 27_000,
    clip_rewards: bool | None = None,
    rom: str | os.PathLike[str] | None = None,
    trust: bool = False,
    show_progress: bool = True,
) -> list[float]:
    """Plays a game, writes the play as replay logs, and returns the whole episodes' scores.

    A recording that was stopped goes on when it is run again with the same arguments.

    Args:
        out_dir: The logs go in its folder replay_logs.
        game: An ALE game or a Gymnasium id. The default is the checkpoint's.
        policy: "random", which is the default, or "scripted", for Breakout.
        checkpoint: A training run to play, in place of a policy.
        epsilon: The share of random actions: 0.1 for the script, and 0.01 for a checkpoint.
        steps: How many steps to write.
        seed: Seeds the policy and the environment.
        rows_per_suffix: How many rows a suffix may have.
        max_steps_per_episode: A game that lasts this long ends in a time-out.
        clip_rewards: The default is to clip them on Atari only.
        rom: "dataset", "ale", a file or a folder. The default is the checkpoint's, or else the DQN
            Replay Dataset's, where that differs from today's ALE's.
        trust: As for `load_policy`, of the checkpoint.
        show_progress: Shows a progress bar.

    Raises:
        UsageError: A setting is not valid.
        DatasetError: The folder holds other logs, or the ROM or the checkpoint cannot be had.

    Example:
        record("data/Pong/1", "Pong", steps=10_000)
    """
    require_positive(steps=steps, max_steps_per_episode=max_steps_per_episode)
    require_flags(clip_rewards=clip_rewards)
    policy = _checked_policy(policy, checkpoint)
    if epsilon is not None and policy == "random":
        raise UsageError("epsilon has no effect on the random policy. Choose another, or omit it.")
    seed = require_play_settings(epsilon, seed)
    if epsilon is None:
        epsilon = _DEFAULT_EPSILON[policy]
    folder = publishing.logs_folder(out_dir)
    settings = {
        "policy": policy,
        "epsilon": float(epsilon),
        "seed": seed,
        "steps": int(steps),
        "max_steps_per_episode": int(max_steps_per_episode),
    }
    earlier = _earlier_attempt(out_dir, folder, settings)

    if rom is None and checkpoint is None and earlier:
        rom = _unnamed_rom(earlier[0])
    trained = None
    if checkpoint is not None:
        trained = load_policy(checkpoint, seed=seed, trust=trust)
    task, environment, player = _set_up(game, policy, trained, roms.as_setting(rom))
    if isinstance(environment, AtariGame):
        settings |= played.settings_of_game(environment)
        _keep_rom(environment)
    if clip_rewards is None:
        clip_rewards = task.is_atari
    if earlier and not _goes_on_from(earlier[0], task, environment, clip_rewards, settings):
        raise _holds_other_logs(out_dir)

    stack_size = getattr(player, "stack_size", 1)
    rules = Rules((seed, 0, RECORDING), float(epsilon), stack_size, max_steps_per_episode)
    writer = ReplayWriter(
        folder,
        rows_per_suffix=rows_per_suffix,
        rewards_clipped=bool(clip_rewards),
        settings=settings,
        **_facts_of(task, environment),
    )
    if earlier and not earlier[-1].has_end:
        writer.mark_cut_start()
    # What is already written is played again, which finds the place and the scores so far.
    written = itertools.chain.from_iterable(episode.actions for episode in earlier)
    schedule = Schedule(None, steps, max_steps_per_episode)
    scores = []
    score = 0.0
    with (
        unfinished.marking(folder, "record"),
        writer,
        contextlib.closing(Arena(environment, _NUM_ENVS)) as arena,
        playing(player, environment, rules, task.name) as (actor, actor_rules),
        progress_bar(f"Recording {task.name}", steps, "step", show_progress) as bar,
    ):
        in_order = _in_order(arena.play(actor, actor_rules, schedule))
        for step in itertools.islice(in_order, steps):
            logged_action = next(written, None)
            if logged_action is None:
                _write_step(writer, step, task, clip_rewards)
            elif not np.array_equal(logged_action, step.action):
                raise _holds_other_logs(out_dir)
            bar.update()
            score += step.reward
            if step.game_over:
                scores.append(score)
                score = 0.0
    return scores


def _facts_of(task: Task, environment: Environment) -> dict[str, Any]:
    """Returns the writer's options that describe the task."""
    facts: dict[str, Any] = {
        "stack_size": task.usual_stack_size,
        "full_action_set": task.full_action_set,
    }
    if task.is_atari:
        facts["game"] = task.name
    else:
        facts["environment"] = task.name
    if is_discrete(environment.action_space):
        facts["num_actions"] = environment.action_space.n
    return facts


def _write_step(writer: ReplayWriter, step: PlayedStep, task: Task, clip_rewards: bool) -> None:
    frame = step.observation
    if task.is_atari and frame.shape[2:] == (1,):  # as Dopamine's own preprocessing gives it
        frame = frame[..., 0]
    reward = step.reward
    if clip_rewards:
        reward = min(max(reward, -1.0), 1.0)
    timeout = step.game_over and not step.terminal
    writer.add(frame, step.action, reward, step.terminal, timeout)


def _in_order(steps: Iterable[PlayedStep]) -> Iterator[PlayedStep]:
    """Yields one episode after another, from steps that come interleaved."""
    waiting: dict[int, collections.deque[PlayedStep]] = collections.defaultdict(collections.deque)
    number = 0
    for step in steps:
        waiting[step.episode].append(step)
        while waiting[number]:
            ready = waiting[number].popleft()
            yield ready
            if ready.game_over:
                del waiting[number]
                number += 1


def _earlier_attempt(out_dir: object, folder: Path, settings: dict[str, Any]) -> list[Episode]:
    """The episodes of a stopped recording with these settings. Any other logs are refused."""
    if publishing.finished_suffixes(folder.parent):
        raise _holds_other_logs(out_dir)
    suffixes = publishing.finished_suffixes(folder)
    if not suffixes:
        return []
    stored = [publishing.settings_of(folder, suffix) for suffix in suffixes]
    if all(played.others_of(one) == settings for one in stored):
        publishing.clear_unfinished(folder)
        names = os.listdir(folder)
        found = checkpoints_in(Location.parse(folder), names)  # open_dataset would refuse them
        dataset = Selection(Corpus(open_checkpoints(found, "packed", skip_bad=False)))
        if len(dataset) < settings["steps"] or unfinished.marks_among(names):
            return list(dataset.episodes)
    raise _holds_other_logs(out_dir)


def _unnamed_rom(episode: Episode) -> str | None:
    """The ROM of a stopped recording by an earlier release, whose default was ALE's."""
    if episode.checkpoint.metadata.game is None:
        return None
    if played.SETTING in episode.checkpoint.metadata.settings:
        return None
    return played.known_rom(episode, episode.checkpoint.metadata.game) or roms.ALE


def _goes_on_from(
    episode: Episode,
    task: Task,
    environment: Environment,
    clip_rewards: bool,
    settings: dict[str, Any],
) -> bool:
    """Whether a stopped recording played and wrote that episode as this one would."""
    if episode.game != task.name or episode.checkpoint.rewards_clipped != clip_rewards:
        return False
    if isinstance(environment, AtariGame) and not environment.has_own_rom:
        rom = roms.name_of(environment.game, environment.rom_md5)
        if played.known_rom(episode, environment.game) not in (None, rom):
            return False
    return played.continues(episode.checkpoint.metadata.settings, settings)


def _keep_rom(game: AtariGame) -> None:
    """The logs name their ROM by its MD5, so a user's own must be found again by that."""
    if game.rom is not None and game.has_own_rom:
        rom_cache.keep_own_rom(game.rom)


def _holds_other_logs(out_dir: object) -> DatasetError:
    return DatasetError(out_dir, "it already holds replay logs", "Record into a new folder")


def _checked_policy(policy: str | None, checkpoint: object) -> str:
    if checkpoint is not None:
        if policy is not None:
            raise UsageError("Give a policy or a checkpoint, not both.")
        return "checkpoint"
    if policy is None:
        return "random"
    require_one_of("policy", policy, POLICIES)
    return policy


def _set_up(
    game: Any, policy: str, trained: Policy | None, rom: str | None
) -> tuple[Task, Environment, Any]:
    """Returns the task, its environment, and what plays it, which is None for random play."""
    if trained is not None:
        assert trained.run is not None
        chosen = trained.run.task(game)
        environment = trained.run.environment(chosen, rom)
        return chosen or Task(name_of(chosen, environment)), environment, trained
    task = Task.named(game)
    if policy == "scripted" and task.name != "Breakout":
        raise UsageError(f"The scripted policy plays Breakout only, not {task.name}.")
    player = None
    if policy == "scripted":
        player = BreakoutScript()
    return task, task_environment(task, rom), player
