"""Every process that a test starts runs this. Collecting took a third of a short script's time."""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 100)
atexit.register(gc.freeze)
