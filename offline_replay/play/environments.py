"""Atari games with Dopamine's preprocessing, and Gymnasium tasks behind the same interface."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from offline_replay.errors import DatasetError, MissingFileError, UsageError
from offline_replay.formats import games

# Dopamine's interface: reset(), step(action), game_over, action_space and observation_space.
Environment = Any
_ROM_SIZES = range(2 << 10, (64 << 10) + 1)


@dataclasses.dataclass(frozen=True)
class Task:
    """An ALE game, as in "Pong", or a Gymnasium id, as in "CartPole-v1"."""

    name: str
    full_action_set: bool = False

    @property
    def is_atari(self) -> bool:
        return games.find_game(self.name) is not None


class GymnasiumTask:
    """Unlike Dopamine's wrapper, this ends an episode at the task's own time limit."""

    def __init__(self, name: str) -> None:
        import gymnasium

        try:
            self.environment = gymnasium.make(name)
        except (gymnasium.error.Error, ImportError) as error:
            raise UsageError(
                f"{name!r} is not an ALE game, and Gymnasium cannot make it: {error} "
                "Use a name such as Breakout, MsPacman or CartPole-v1."
            ) from None
        self.action_space = self.environment.action_space
        self.observation_space = self.environment.observation_space
        self.game_over = False

    def reset(self) -> Any:
        self.game_over = False
        return self.environment.reset()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.environment.step(action)
        self.game_over = terminated or truncated
        return observation, float(reward), terminated, info


def action_count(environment: Environment) -> int:
    if not hasattr(environment.action_space, "n"):
        raise UsageError(
            f"These agents choose among discrete actions, not from {environment.action_space}. "
            "Sample the data with FixedReplayBuffer for an agent of your own."
        )
    return int(environment.action_space.n)


def emulator(environment: Environment) -> Any:
    """The ALEInterface inside an environment, or None."""
    return getattr(_innermost(environment), "ale", None)


def seed_environment(environment: Environment, *entropy: int) -> None:
    """Makes the episodes that follow a function of `entropy` alone."""
    import gymnasium

    inner = getattr(environment, "environment", None)
    if isinstance(inner, gymnasium.Env):
        inner.reset(seed=int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def picture(environment: Environment) -> Any:
    """What a person would see, in RGB."""
    if (ale := emulator(environment)) is not None:
        return ale.getScreenRGB()
    task = _innermost(environment)
    if "rgb_array" not in getattr(task, "metadata", {}).get("render_modes", ()):
        raise UsageError("This environment cannot draw itself. Leave out the video.")
    task.render_mode = "rgb_array"
    return task.render()


def _innermost(environment: Environment) -> Any:
    return getattr(getattr(environment, "environment", None), "unwrapped", None)


def use_rom(game: Any, rom_id: str, rom: Path) -> None:
    """ALE ends the process on a ROM that it cannot place, so the checks come first."""
    remedy = f"Give the path of a {rom_id}.bin"
    if not rom.is_file():
        raise MissingFileError(rom, "there is no such ROM file", remedy)
    if rom.stat().st_size not in _ROM_SIZES:
        raise DatasetError(rom, "it does not have the size of an Atari 2600 ROM", remedy)
    if (known_as := game.ale.isSupportedROM(rom)) not in (None, rom_id):
        raise DatasetError(rom, f"it is the ROM of {known_as}", remedy)

    def load_game() -> None:
        # ALE recognises a ROM whose checksum is new to it by the name of its file.
        with tempfile.TemporaryDirectory() as folder:
            game.ale.loadROM(str(shutil.copyfile(rom, Path(folder, f"{rom_id}.bin"))))

    game.load_game = load_game  # Seeding calls it again.
    load_game()
