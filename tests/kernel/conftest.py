"""Guests for the kernel tests. Each kernel boots once, and only one runs at a time.

A test leaves the guest as it found it (swap, modules, cgroups). After a failure it need not:
the next test gets a fresh boot.
"""

from pathlib import Path

import pytest

from tests.kernel.guest import KERNELS, NEW_KERNEL, OLD_KERNEL, Guest

TEST_SECONDS = 900


def kernel_of(item):
    if "any_guest" in item.fixturenames:
        return item.callspec.params["any_guest"]
    return OLD_KERNEL if "old_guest" in item.fixturenames else NEW_KERNEL


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    ours = [item for item in items if Path(__file__).parent in item.path.parents]
    for item in ours:
        item.add_marker(pytest.mark.kernel)
        item.add_marker(pytest.mark.timeout(TEST_SECONDS))
    yield
    items.sort(key=lambda item: KERNELS.index(kernel_of(item)) if item in ours else -1)


class Lab:
    def __init__(self, directories):
        self.directories = directories
        self.builds = directories.mktemp("builds")
        self.running = None

    def shut_down(self):
        if self.running:
            self.running.shut_down()
            self.running = None

    def lend(self, kernel, session):
        if not (self.running and self.running.kernel == kernel and self.running.alive):
            self.shut_down()
            self.running = Guest(kernel, self.directories.mktemp("guest"), self.builds)
            self.running.wait_for_boot()
        failures = session.testsfailed
        yield self.running
        reusable = False
        try:
            self.running.kill_background()
            self.running.check_log()
            reusable = session.testsfailed == failures
        finally:
            if not reusable:
                self.shut_down()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory)
    yield lab
    lab.shut_down()


@pytest.fixture
def guest(lab, request):
    """Linux 6.12."""
    yield from lab.lend(NEW_KERNEL, request.session)


@pytest.fixture
def old_guest(lab, request):
    """Linux 6.1."""
    yield from lab.lend(OLD_KERNEL, request.session)


@pytest.fixture(params=KERNELS)
def any_guest(lab, request):
    """Each kernel in turn."""
    yield from lab.lend(request.param, request.session)
