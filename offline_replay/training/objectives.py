"""The released import path of `agents.objectives`."""

from offline_replay.agents.objectives import *  # noqa: F403
