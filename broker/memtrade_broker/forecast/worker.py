"""A process that fits forecasts, so that the broker loads no NumPy and shares no GIL with it.

The broker holds a `Worker`; `python -m` of this module is the other end.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

from memtrade_broker.forecast.outlook import Outlook

# The first answer also pays for importing statsmodels, on a machine that may be busy.
DEADLINE_SECONDS = 60.0
NICENESS = 10
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class ForecastFailed(Exception):
    pass


class Worker:
    """Starts its process when first asked, and another after that one has died or hung."""

    def __init__(self, deadline_seconds: float = DEADLINE_SECONDS) -> None:
        self.deadline_seconds = deadline_seconds
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def pid(self) -> int | None:
        running = self._running
        return running[0].pid if running else None

    def refresh(self, free_share: Sequence[float], previous: Outlook | None, tune: bool) -> Outlook:
        request = [free_share, previous.to_json() if previous else None, tune]
        try:
            connection = self._connect()
            connection.send_bytes(json.dumps(request).encode())
            if not connection.poll(self.deadline_seconds):
                raise TimeoutError(f"no answer within {self.deadline_seconds:g}s")
            reply = json.loads(connection.recv_bytes())
        except (OSError, EOFError) as error:
            self.close()
            raise ForecastFailed(f"the worker was lost ({str(error) or 'it ended'})") from error
        if "error" in reply:
            raise ForecastFailed(reply["error"])
        return Outlook.from_json(reply["outlook"])

    def interrupt(self) -> None:
        """Make a `refresh` on another thread fail now."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            process, connection = running
            process.kill()
            process.wait()
            connection.close()

    def _connect(self) -> Connection:
        if self._running and self._running[0].poll() is not None:
            self.close()
        if self._running is None:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | ONE_THREAD,
                )
            self._running = process, ours
        return self._running[1]


def _listen(connection: Connection, requests: queue.Queue[bytes]) -> None:
    """The connection closes however the broker ends, and that ends us even in mid-fit."""
    try:
        while True:
            requests.put(connection.recv_bytes())
    finally:
        os._exit(0)


def _answer(request: bytes) -> str:
    free_share, stored, tune = json.loads(request)
    try:
        import numpy as np

        from memtrade_broker.forecast import arima

        previous = Outlook.from_json(stored) if stored else None
        outlook = arima.refresh(np.array(free_share, dtype=np.float64), previous, tune)
        return json.dumps({"outlook": outlook.to_json()}, allow_nan=False)
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the broker, which ends us.
    os.nice(NICENESS)
    requests: queue.Queue[bytes] = queue.Queue(1)
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    while True:
        connection.send_bytes(_answer(requests.get()).encode())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
