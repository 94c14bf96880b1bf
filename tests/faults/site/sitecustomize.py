"""Loaded by every Python process whose wall clock can be skewed.

libfaketime 0.9.10 fails the absolute sleep of Python 3.11 with EINVAL when it is told to leave the
monotonic clock alone. Waiting on a lock takes as long, and works.
"""

import threading
import time


def _sleep(seconds):
    threading.Event().wait(seconds)


time.sleep = _sleep
