"""Python imports this at the start of each subprocess of the tests, since its directory is on PYTHONPATH.

Importing PyTorch creates so many objects that garbage collection takes a third of a short command's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # The collections at exit then skip those objects.
