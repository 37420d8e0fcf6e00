"""Runs first in each Python that a test starts. Collecting garbage among MONAI's imports costs each some seconds."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
