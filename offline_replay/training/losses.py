"""The released import path of `agents.losses`."""

from offline_replay.agents.losses import *  # noqa: F403
