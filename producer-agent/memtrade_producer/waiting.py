"""Lets the main thread sleep until there is work, or a signal asks it to stop."""

import contextlib
import queue
import signal


class Waiter:
    """Make it on the main thread."""

    def __init__(self) -> None:
        # Unlike an Event, this queue may be used from a signal handler.
        self._should_stop: queue.SimpleQueue[bool] = queue.SimpleQueue()
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Respect nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda *_: self._should_stop.put(True))

    def wake(self) -> None:
        if self._should_stop.empty():
            self._should_stop.put(False)

    def should_stop(self, within_seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            return self._should_stop.get(timeout=within_seconds)
        return False
