"""Suits Python to a server that holds many thousands of waiting requests."""

import gc
import sys

# At the default of 700, every waiting request is walked again every few seconds, stopping all.
OBJECTS_BETWEEN_COLLECTIONS = 50_000
# The holder of the market's lock waits this long for its turn after each statement.
SWITCH_SECONDS = 0.001


def tune() -> None:
    gc.freeze()  # What has been imported is here to stay.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    sys.setswitchinterval(SWITCH_SECONDS)
