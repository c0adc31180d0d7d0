"""Every Python process that the tests start runs this first. It only saves time."""

import atexit
import gc
import os

# The frameworks leave millions of objects for each collection to visit, and again at exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
os.fsync = os.fstat  # Tests kill processes but never the machine, so none waits for the disk.
