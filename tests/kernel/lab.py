"""Lends running guests to tests, and boots new ones only when a test needs other machines."""

import contextlib
from typing import NamedTuple

import pytest

from tests.kernel.guest import NEW_KERNEL, Guest

TEST_SECONDS = 900


class Machine(NamedTuple):
    """What to boot. `set_up` is run once, after the boot."""

    kernel: str = NEW_KERNEL
    topology: str | None = None
    memory_mib: int | None = None
    devices: str = ""
    set_up: str = ""


def mark_tests_in(directory, items):
    """Marks the tests under that directory as the lab's, and returns them."""
    ours = [item for item in items if directory in item.path.parents]
    for item in ours:
        item.add_marker(pytest.mark.kernel)
        item.add_marker(pytest.mark.timeout(TEST_SECONDS))
    return ours


class Lab:
    def __init__(self, directories):
        self.directories = directories
        self.builds = directories.mktemp("builds")
        self._machines = ()
        self._running = []

    def shut_down(self):
        running, self._running, self._machines = self._running, [], ()
        for guest in running:
            guest.shut_down()

    def _boot(self, machines):
        self.shut_down()
        for kernel, topology, memory_mib, devices, _ in machines:
            directory = self.directories.mktemp("guest")
            guest = Guest(kernel, directory, self.builds, topology, memory_mib, devices)
            self._running.append(guest)
        for guest, machine in zip(self._running, machines, strict=True):
            guest.wait_for_boot()
            if machine.set_up:
                guest.output(machine.set_up)
        self._machines = machines

    @contextlib.contextmanager
    def lending(self, session, *machines):
        """Guests that run side by side. After a failure, the next test gets a fresh boot."""
        if machines != self._machines or not all(guest.alive for guest in self._running):
            self._boot(machines)
        failures = session.testsfailed
        yield list(self._running)
        reusable = False
        try:
            for guest in self._running:
                guest.kill_background()
                guest.close_forwards()
                guest.check_log()
            reusable = session.testsfailed == failures
        finally:
            if not reusable:
                self.shut_down()

    def lend(self, session, machine):
        """The body of a fixture that gives one guest."""
        with self.lending(session, machine) as (guest,):
            yield guest
