"""Turns /proc/PID/smaps into idle memory. Pure: the caller reads the files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_HEADER = re.compile(r"(?m)^([0-9a-f]+)-[0-9a-f]+ \S{4} \S+ (\S+) (\d+) *(.*)\n")
_SIZE = re.compile(r"(?m)^(\w+): +(\d+) kB")
_PINNED = re.compile(r"(?m)^VmFlags:.* (?:lo|ht|io|pf)\b")
# The kernel's names for shared memory that is on no mount.
_SHARED_MEMORY_NAMES = ("/memfd:", "/SYSV", "/dev/zero", "[anon_shmem:")


@dataclass(frozen=True)
class Mapping:
    source: str
    """Equal for mappings that may hold the same pages: of one file, or inherited across fork."""
    is_anonymous: bool
    """Only swap could take it. That includes shared memory."""
    is_pinned: bool
    proportional_bytes: int
    """Resident, with each shared page divided among those who map it."""
    private_bytes: int
    referenced_bytes: int
    huge_bytes: int


def parse_smaps(text: str, tmpfs_devices: Collection[str] = ()) -> Iterator[Mapping]:
    parts = _HEADER.split(text)[1:]
    for start, device, inode, name, body in zip(*[iter(parts)] * 5, strict=True):
        sizes = defaultdict(int, {key: int(kib) << 10 for key, kib in _SIZE.findall(body)})
        hugetlb_bytes = sizes["Private_Hugetlb"]
        if not (sizes["Rss"] or hugetlb_bytes):
            continue
        is_shared_memory = device in tmpfs_devices or name.startswith(_SHARED_MEMORY_NAMES)
        has_file = inode != "0" or is_shared_memory
        yield Mapping(
            source=f"{device} {inode}" if has_file else start,
            # A private mapping of a file turns anonymous as it is written to.
            is_anonymous=is_shared_memory or not has_file or 2 * sizes["Anonymous"] > sizes["Rss"],
            is_pinned=bool(_PINNED.search(body)),
            proportional_bytes=sizes["Pss"] + hugetlb_bytes,
            private_bytes=sizes["Private_Clean"] + sizes["Private_Dirty"],
            referenced_bytes=sizes["Referenced"],
            huge_bytes=sizes["AnonHugePages"] + sizes["ShmemPmdMapped"] + sizes["FilePmdMapped"],
        )


def parse_tmpfs_devices(mountinfo: str) -> set[str]:
    """Written as smaps writes them, in hexadecimal."""
    found = re.findall(r"(?m)^\d+ \d+ (\d+):(\d+) .* - tmpfs ", mountinfo)
    return {f"{int(major):02x}:{int(minor):02x}" for major, minor in found}


@dataclass
class _Source:
    resident_bytes: int = 0
    referenced_bytes: int = 0
    private_idle_bytes: int = 0


class Tally:
    """Adds up the mappings of many processes.

    smaps says how many pages were touched, but not which. So idle memory is a lower bound: a shared
    page counts once, and as if every process that touched something had touched different pages.
    """

    def __init__(self) -> None:
        self._sources: defaultdict[tuple[bool, str], _Source] = defaultdict(_Source)
        self.pinned_bytes = 0
        self.huge_bytes = 0

    def add(self, mapping: Mapping, *, was_watched: bool = True) -> None:
        """Memory that was not watched for the whole window is not known to be idle."""
        if mapping.is_pinned:
            self.pinned_bytes += mapping.proportional_bytes
            return
        referenced_bytes = mapping.referenced_bytes
        if not was_watched:
            referenced_bytes = max(referenced_bytes, mapping.proportional_bytes)
        source = self._sources[mapping.is_anonymous, mapping.source]
        source.resident_bytes += mapping.proportional_bytes
        source.referenced_bytes += referenced_bytes
        source.private_idle_bytes += max(mapping.private_bytes - referenced_bytes, 0)
        self.huge_bytes += mapping.huge_bytes

    def resident_bytes(self, *, anonymous: bool) -> int:
        return sum(source.resident_bytes for source in self._of(anonymous))

    def idle_bytes(self, *, anonymous: bool) -> int:
        return sum(
            max(source.resident_bytes - source.referenced_bytes, source.private_idle_bytes)
            for source in self._of(anonymous)
        )

    def _of(self, anonymous: bool) -> list[_Source]:
        return [source for (kind, _), source in self._sources.items() if kind == anonymous]
