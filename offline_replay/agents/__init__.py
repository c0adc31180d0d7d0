"""Objectives, networks and the learner, in JAX, Flax and Optax alone.

Importing any of it registers the gin names of all.
"""

from offline_replay.agents import augmentation, losses, objectives

__all__ = ["augmentation", "losses", "objectives"]
