"""Imports the slow libraries once for all pages of the docs. Dopamine is left to each page."""

import gc
import importlib
import os

from numba.core.registry import cpu_target

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
FRAMEWORKS = ("tensorflow", "tf_keras", "flax.linen", "optax", "orbax.checkpoint", "torch")
for name in (*FRAMEWORKS, "ale_py", "cv2", "gymnasium", "matplotlib.figure", "scipy.stats"):
    importlib.import_module(name)
cpu_target.target_context.refresh()  # which imports the rest of Numba
gc.freeze()
