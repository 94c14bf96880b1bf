"""Stops processes for certain. After a bare `kill`, their other threads may run on for a while."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.commands import eventually


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: set(_thread_states(pid)) == {"T"})


@contextmanager
def paused(pid):
    try:
        freeze(pid)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def _thread_states(pid):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            yield (thread / "stat").read_text().rpartition(")")[2].split()[0]
