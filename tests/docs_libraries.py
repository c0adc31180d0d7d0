"""Imports the slow libraries once for all pages of the docs. Dopamine is left to each page."""

import importlib
import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
for name in ("tensorflow", "tf_keras", "flax.linen", "optax", "orbax.checkpoint", "numba", "torch"):
    importlib.import_module(name)
