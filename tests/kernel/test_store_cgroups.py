"""A Redis store in a cgroup of its own, below a unit's delegated one."""

import json
import sys

from memtrade_protocol.units import MIB
from tests.kernel.harvesting import PROGRAMS

UNIT = "/sys/fs/cgroup/lender.service"


def test_a_stores_cgroup_follows_its_size_and_is_restored_when_changed(guest):
    guest.output(f"echo +memory > /sys/fs/cgroup/cgroup.subtree_control; mkdir {UNIT}")
    program = f"exec {sys.executable} {PROGRAMS}/confine_store.py {UNIT}"
    seen = guest.output(f"echo $$ > {UNIT}/cgroup.procs; {program}", timeout=600)
    guest.output(f"rmdir {UNIT}/agent {UNIT}; rm -r /run/agent")
    assert json.loads(seen) == {
        "agent": "agent",
        "parent": "lender.service",
        "limits": [str(160 * MIB), "0"],
        "halved": [str(88 * MIB), "0"],
    }
