"""The released import path of `agents.networks`."""

from offline_replay.agents.networks import *  # noqa: F403
