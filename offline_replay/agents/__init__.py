"""Objectives, networks and the learner, in JAX, Flax and Optax alone."""
