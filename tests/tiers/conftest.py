"""Guests with emulated RDMA, CXL and tiered memory, under the same rules as in tests/kernel."""

from pathlib import Path

import pytest

from tests.kernel.lab import Lab, mark_tests_in
from tests.tiers.machines import FABRIC_MACHINE, NUMA_MACHINE, ivshmem_machine

GUEST_FIXTURES = ("fabric_guest", "ivshmem_guests", "numa_guest")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    ours = mark_tests_in(Path(__file__).parent, items)
    yield
    items.sort(
        key=lambda item: [it not in item.fixturenames for it in GUEST_FIXTURES] * (item in ours)
    )


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory)
    yield lab
    lab.shut_down()


@pytest.fixture
def numa_guest(lab, request):
    """Node 0 has the CPUs and 512 MiB. Node 1 has 1 GiB, in a slower tier."""
    yield from lab.lend(request.session, NUMA_MACHINE)


@pytest.fixture
def fabric_guest(lab, request):
    """A CXL type-3 device of 1 GiB as /dev/dax0.0, and Soft-RoCE as rxe0."""
    yield from lab.lend(request.session, FABRIC_MACHINE)


@pytest.fixture
def ivshmem_file(lab):
    return lab.builds / "ivshmem"


@pytest.fixture
def ivshmem_guests(lab, ivshmem_file, request):
    """Two guests that map the same memory."""
    machine = ivshmem_machine(ivshmem_file)
    with lab.lending(request.session, machine, machine) as guests:
        yield guests
