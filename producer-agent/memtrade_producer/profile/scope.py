"""Which processes a profile watches."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from memtrade_producer.harvest.cgroups import open_cgroup
from memtrade_producer.harvest.targets import resolve_targets
from memtrade_producer.kernel import PAGE_BYTES, read_counters, read_text
from memtrade_protocol.errors import InvalidInput


@dataclass(frozen=True)
class Process:
    pid: int
    parent_pid: int
    started_ticks: int
    resident_bytes: int

    @property
    def identity(self) -> tuple[int, int]:
        """A pid alone may be used again within a window."""
        return self.pid, self.started_ticks


def read_process(proc: Path, pid: int) -> Process | None:
    # The name, in brackets, may hold anything.
    fields = read_text(proc / f"{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 22:
        return None
    return Process(pid, int(fields[1]), int(fields[19]), int(fields[21]) * PAGE_BYTES)


class Scope:
    """Cgroups, units and processes with their descendants; the whole machine if none is named."""

    def __init__(
        self,
        cgroups: Sequence[str] = (),
        units: Sequence[str] = (),
        pids: Sequence[int] = (),
        kernel_root: Path = Path("/"),
    ) -> None:
        self.kernel_root = kernel_root
        self.proc = kernel_root / "proc"
        targets = resolve_targets(cgroups, units, kernel_root)
        paths = {target.path for target in targets}
        self._cgroups = [path for path in paths if paths.isdisjoint(path.parents)]
        self._family = set()
        for pid in pids:
            if (process := read_process(self.proc, pid)) is None:
                raise InvalidInput(f"there is no process {pid}; ps lists them")
            self._family.add(process.identity)
        names = [target.name for target in targets] + [f"process {pid}" for pid in pids]
        self._is_machine = not names
        self.name = ", ".join(names) or "this machine"

    def processes(self) -> list[Process]:
        """Those that have memory now, but not the profiler."""
        if self._is_machine:
            found = self._everyone()
        else:
            cgroups = filter(None, map(open_cgroup, self._cgroups))
            members = (read_process(self.proc, pid) for it in cgroups for pid in it.pids())
            found = [*filter(None, members), *self._descendants()]
        unique = {process.pid: process for process in found if process.pid != os.getpid()}
        return [process for process in unique.values() if process.resident_bytes]

    def _everyone(self) -> list[Process]:
        pids = [int(entry.name) for entry in self.proc.iterdir() if entry.name.isdecimal()]
        return [process for pid in pids if (process := read_process(self.proc, pid))]

    def _descendants(self) -> list[Process]:
        everyone = self._everyone() if self._family else []
        children = defaultdict(list)
        for process in everyone:
            children[process.parent_pid].append(process)
        family = [process for process in everyone if process.identity in self._family]
        for process in family:
            family += children.pop(process.pid, [])
        # Remembered, so that a worker whose parent has ended is still followed.
        self._family = {process.identity for process in family}
        return family

    def unmapped_cache_bytes(self) -> int | None:
        """Files used through read and write, whose pages are in no process's smaps."""
        if self._is_machine:
            sizes = read_counters(self.proc / "meminfo")
            cached_kib = sizes.get("Cached", 0) + sizes.get("Buffers", 0)
            return max(cached_kib - sizes.get("Mapped", 0), 0) << 10
        total_bytes = 0
        for path in self._cgroups:
            stat = read_counters(path / "memory.stat")
            cached_bytes = stat.get("file", stat.get("total_cache", 0))
            mapped_bytes = stat.get("file_mapped", stat.get("total_mapped_file", 0))
            total_bytes += max(cached_bytes - mapped_bytes, 0)
        return total_bytes if self._cgroups else None
