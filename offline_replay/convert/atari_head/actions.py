"""Projects what a person pressed onto the actions that a game has."""

from offline_replay.errors import UsageError
from offline_replay.formats.games import FULL_ACTION_NAMES, minimal_actions


def projection(game: str) -> list[int]:
    """For each of ALE's 18 actions, the index in the game's minimal set that comes closest.

    That action presses nothing that the person did not, keeps as much of the movement as any
    does, and then keeps fire. Of equals, the first in ALE's order wins.
    """
    allowed = [_buttons(action) for action in minimal_actions(game)]
    if set() not in allowed:
        raise UsageError(f"{game} has no NOOP, so not every press maps to one of its actions.")
    return [
        allowed.index(
            max(
                (buttons for buttons in allowed if buttons <= _buttons(action)),
                key=lambda buttons: (len(buttons - {"FIRE"}), "FIRE" in buttons),
            )
        )
        for action in range(len(FULL_ACTION_NAMES))
    ]


def _buttons(action: int) -> set[str]:
    name = FULL_ACTION_NAMES[action]
    return {button for button in ("UP", "DOWN", "LEFT", "RIGHT", "FIRE") if button in name}
