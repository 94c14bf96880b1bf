"""Cleans up in multiprocessing workers, which never run `atexit` handlers.

A worker ends with `os._exit` or, when a `with Pool()` block is left, by SIGTERM.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

# How long the main thread has to start on a SIGTERM before another thread does its work.
SIGTERM_GRACE_SECONDS = 1.0

_registered_pid: int | None = None
_clean_ups: list[Callable[[], None]] = []


def call_on_exit(clean_up: Callable[[], None], priority: int = 0) -> None:
    """In a worker, run `clean_up` before it ends. Those of a higher priority run first."""
    global _registered_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if not multiprocessing or not multiprocessing.parent_process():
        return
    if is_first := _registered_pid != os.getpid():
        _registered_pid = os.getpid()
        _clean_ups.clear()
    if clean_up in _clean_ups:
        return
    _clean_ups.append(clean_up)
    from multiprocessing.util import Finalize

    Finalize(None, clean_up, exitpriority=priority)
    # Only the main thread may set a handler, and a program's own handler is left alone.
    on_main_thread = threading.current_thread() is threading.main_thread()
    if is_first and on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _SigtermHandler(_run_clean_ups).install()


def _run_clean_ups() -> None:
    for clean_up in _clean_ups:
        clean_up()


class _SigtermHandler:
    """Cleans up, then dies as the worker would have without a handler."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        self._clean_up = clean_up
        self._signals, self._wakeup = os.pipe()
        self._pid = os.getpid()

    def install(self) -> None:
        os.set_blocking(self._wakeup, False)
        if (in_use := signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(in_use)
            os.close(self._signals)
            os.close(self._wakeup)
            return
        signal.signal(signal.SIGTERM, self)
        os.register_at_fork(after_in_child=self._uninstall)
        threading.Thread(target=self._watch, name="memtrade-sigterm", daemon=True).start()

    def _uninstall(self) -> None:
        if (in_use := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(in_use)
        if self._is_waiting():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _is_waiting(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            self._clean_up()
        finally:
            signal.raise_signal(number)

    def _watch(self) -> None:
        # Python runs handlers only between bytecodes. A worker that is inside a long native
        # call, or was just about to block, would otherwise hang the pool that waits for it.
        while signal.SIGTERM not in os.read(self._signals, 64):
            pass
        time.sleep(SIGTERM_GRACE_SECONDS)
        if self._is_waiting():
            try:
                self._clean_up()
            finally:
                os.kill(self._pid, signal.SIGKILL)
