"""The parsers against files captured from real kernels, which are not ours to distribute.

Set MEMTRADE_TEST_DATA to a directory whose kernel/ holds the captures as tar archives.
"""

import os
import re
import tarfile
from pathlib import Path

import pytest

from memtrade_producer.doctor import examine
from memtrade_producer.harvest.cgroups import CgroupV1, CgroupV2, open_cgroup
from memtrade_producer.kernel import Kernel, Pool, read_counters
from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.units import GIB, MIB

DATA = os.environ.get("MEMTRADE_TEST_DATA")
# Not collected without the data, since a skip fails in CI.
__test__ = bool(DATA)
# The kernel updates a cgroup's counters in batches, and a capture is not one instant.
SLACK_BYTES = 8 * MIB
VERSIONS = {CgroupV1: 1, CgroupV2: 2}


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    root = tmp_path_factory.mktemp("captures")
    for archive in Path(DATA, "kernel").glob("*.tar*"):
        with tarfile.open(archive) as opened:
            for member in filter(tarfile.TarInfo.isfile, opened):
                path = (root / member.name).resolve()
                assert path.is_relative_to(root.resolve())
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(opened.extractfile(member).read())

    def find(pattern):
        found = sorted(root.glob(pattern))
        assert found, f"no {pattern} in the archives of {DATA}/kernel"
        return found

    return find


def test_no_line_of_a_counter_file_is_lost(captures):
    for name in ("meminfo", "vmstat", "memory.stat", "memory.events"):
        for file in captures(f"**/{name}"):
            numbers = [int(line.split()[1]) for line in file.read_text().splitlines()]
            assert list(read_counters(file).values()) == numbers, file


def test_every_machine_has_a_sane_level(captures):
    for file in captures("*/proc/meminfo"):
        kernel = Kernel(file.parents[1])
        [level] = kernel.levels(kernel.pools()).values()
        assert level.capacity_bytes == int(file.read_text().split()[1]) * 1024
        assert 0 < level.unused_bytes < level.capacity_bytes < 16384 * GIB, file
        assert 0 < level.spare_bytes < level.capacity_bytes, file
        assert not kernel.has_pressure_data()


def test_every_cgroup_has_a_sane_reading(captures):
    versions = set()
    for file in captures("**/memory.stat"):
        cgroup = open_cgroup(file.parent)
        reading = cgroup.read()
        version = VERSIONS[type(cgroup)]
        versions.add(version)
        assert reading.usage_bytes == int((file.parent / cgroup.usage_name).read_text())
        listed_bytes = reading.anonymous_bytes + reading.file_bytes
        assert listed_bytes <= reading.usage_bytes + SLACK_BYTES, file
        assert listed_bytes > 0 or reading.usage_bytes < 64 * MIB, file
        assert reading.reclaimable_bytes(swap_free_bytes=0) <= reading.file_bytes, file
        assert (reading.pressure is None) == (version == 1), file
        if version == 2:
            total = re.search(r"total=(\d+)", (file.parent / "memory.pressure").read_text())
            assert reading.pressure.memory_seconds == pytest.approx(int(total[1]) / 1e6)

    assert versions == {1, 2}


def test_no_limit_is_never_read_as_a_huge_one(captures):
    for file in captures("**/memory.stat"):
        pool = Pool(f"cgroup_v{VERSIONS[type(open_cgroup(file.parent))]}", file.parent)
        for level in Kernel(file.parent).levels([pool]).values():
            assert level.spare_bytes <= level.capacity_bytes < 16384 * GIB, file


def test_the_doctor_reads_every_tree_and_finds_pressure_only_where_it_is(captures):
    with_pressure = {file.parents[2] for file in captures("*/proc/pressure/memory")}
    for root in captures("*"):
        found = {it.name: it for it in examine(ProducerSettings.load(kernel_root=root))}
        assert (found["pressure"].status == "ok") == (root in with_pressure), root
