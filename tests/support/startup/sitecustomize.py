"""Every process of the tests runs this first. Collections over torch's modules take a third of a start."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
