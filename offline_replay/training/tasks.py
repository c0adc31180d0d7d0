"""The environment of a task, with Dopamine's preprocessing on Atari."""

from pathlib import Path

from offline_replay.adapters.dopamine import compat
from offline_replay.errors import UsageError
from offline_replay.formats import games
from offline_replay.play.environments import Environment, GymnasiumTask, Task, use_rom


def task_environment(task: Task, rom: str | None = None) -> Environment:
    """Gin bindings of create_atari_environment and AtariPreprocessing apply."""
    if not task.is_atari:
        if rom is not None:
            raise UsageError(f"A ROM was given, but {task.name} is not an Atari game.")
        return GymnasiumTask(task.name)
    compat.repair()
    import ale_py
    import gymnasium
    from dopamine.discrete_domains import atari_lib

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner
    environment = atari_lib.create_atari_environment(game_name=games.find_game(task.name))
    game = environment.environment.unwrapped
    if rom is not None:
        use_rom(game, games.rom_id(task.name), Path(rom))
    if task.full_action_set:
        game._action_set = game.ale.getLegalActionSet()
        game.action_space = gymnasium.spaces.Discrete(len(game._action_set))
    return environment
