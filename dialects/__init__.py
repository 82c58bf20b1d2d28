"""The `fusion`, `sched` and `cuda` dialects, and the index expressions they share."""

import time

IMPORTED_AT = time.time()
"""Every other layer imports this one first. The disk cache distrusts sources that change later."""
