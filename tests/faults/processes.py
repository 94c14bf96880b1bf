"""What the kernel says of the run's processes, so that no check rests on the product's word."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from memtrade_protocol.units import KIB, MIB, SLAB_BYTES

HUGE_PAGE_BYTES = 2 * MIB
GONE = (FileNotFoundError, ProcessLookupError)
MAPPING = re.compile(r"^(\w+)-(\w+) rw-p .*\n(?:[A-Z].*\n)+", re.MULTILINE)


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    parent: int


def running():
    found = []
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(*GONE):
            head, _, tail = (directory / "stat").read_text().rpartition(")")
            state, parent = tail.split()[:2]
            if state not in "ZX":
                found.append(Process(int(directory.name), head.partition("(")[2], int(parent)))
    return found


def children(pid):
    return [process for process in running() if process.parent == pid]


def slabs(slabd_pid):
    """The address of each slab, and the bytes that all of them keep resident."""
    starts, resident_bytes = [], 0
    with suppress(*GONE):
        for mapping in MAPPING.finditer(Path(f"/proc/{slabd_pid}/smaps").read_text()):
            start, end = int(mapping[1], 16), int(mapping[2], 16)
            # Only slabs are this large and left out of core dumps. Neighbours can merge.
            if end - start >= SLAB_BYTES and " dd" in mapping[0].partition("VmFlags:")[2]:
                start += -start % HUGE_PAGE_BYTES
                starts += range(start, end - SLAB_BYTES + 1, SLAB_BYTES)
                resident_bytes += KIB * int(re.search(r"\nRss: +(\d+)", mapping[0])[1])
    return starts, resident_bytes


def oom_score_adjustment(pid):
    with suppress(*GONE):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())
    return None
