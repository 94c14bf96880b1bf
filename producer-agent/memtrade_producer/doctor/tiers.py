"""Which fast tiers this machine could offer, and which it does. TCP needs none of them."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from memtrade_producer import control
from memtrade_producer.doctor import agent
from memtrade_producer.doctor.finding import Finding
from memtrade_producer.kernel import read_number, read_text
from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.errors import MemtradeError
from memtrade_protocol.fabrics import Fabric, rdma_ports
from memtrade_protocol.units import SLAB_BYTES, format_size

VERBS_LIBRARY = "libibverbs.so.1"
IVSHMEM_IDS = ["0x1af4", "0x1110"]
TITLES = {"host": "same host", "rdma": "RDMA", "dax": "DAX", "ivshmem": "ivshmem"}


@dataclass(frozen=True)
class Candidate:
    """Something that a fabric could run on."""

    label: str
    device: str | None = None
    port: int | None = None
    obstacle: str | None = None
    fix: str | None = None

    def suits(self, fabric: Fabric) -> bool:
        named = fabric.device
        if named and fabric.kind == "ivshmem":  # lspci leaves out the domain.
            named = ("0000:" if named.count(":") == 1 else "") + named.lower()
        is_device = self.device is None or named in (None, self.device)
        return is_device and fabric.port in (None, self.port)


def examine(settings: ProducerSettings) -> list[Finding]:
    root, served = settings.kernel_root, _served(settings)
    candidates = {
        "host": [Candidate("shared memory")],
        "rdma": _rdma(root),
        "dax": _dax(root),
        "ivshmem": _ivshmem(root),
    }
    findings = []
    for kind, found in candidates.items():
        running = [it for it in served if it.id.startswith(f"{kind}:")]
        waiting = [
            it
            for it in settings.fabrics or ()
            if it.kind == kind and all(it.id != each.id for each in running)
        ]
        lines = [*map(_running, running), *(_listed(it, found, root) for it in waiting)]
        findings += lines or [_unlisted(kind, found)]
    return findings


def _served(settings: ProducerSettings) -> list[control.FabricUse]:
    """An agent that runs has tried its fabrics, which is better than any guess."""
    with contextlib.suppress(MemtradeError):
        status = control.ask(settings.state_dir, control.Order(action="status"))
        if isinstance(status, control.AgentStatus):
            return status.fabrics
    return []


def _running(fabric: control.FabricUse) -> Finding:
    title = TITLES[fabric.id.partition(":")[0]]
    if fabric.trouble:
        return Finding(title, "warning", fabric.describe(), "correct that, and restart the agent")
    return Finding(title, "ok", fabric.describe())


def _listed(fabric: Fabric, candidates: Sequence[Candidate], root: Path) -> Finding:
    title = TITLES[fabric.kind]
    suitable = [it for it in candidates if it.suits(fabric)]
    if fabric.kind == "dax" and not suitable and fabric.device:
        suitable = _dax_by_path(root, fabric.device)
    if not suitable:
        others = ", ".join(it.label for it in candidates) or "none"
        detail = f"{fabric.id} is listed, but its device is missing; this machine has {others}"
        return Finding(title, "warning", detail, "correct the fabric, or load the device's driver")
    if len(suitable) > 1 and fabric.kind != "rdma":
        detail = f"{fabric.id} is listed, and could be {' or '.join(it.label for it in suitable)}"
        return Finding(title, "warning", detail, f"add ?device={suitable[0].device} or another")
    best = min(suitable, key=lambda it: it.obstacle is not None)
    if best.obstacle:
        detail = f"{fabric.id} is listed, but {best.label} {best.obstacle}"
        return Finding(title, "warning", detail, best.fix)
    return Finding(title, "ok", f"{fabric.id} will be offered, over {best.label}")


def _unlisted(kind: str, candidates: Sequence[Candidate]) -> Finding:
    title = TITLES[kind]
    if kind == "host":
        return Finding(title, "ok", "not offered; with --fabric host, consumers here map slabs")
    if not candidates:
        return Finding(title, "ok", "no device; not needed")
    if usable := [it for it in candidates if not it.obstacle]:
        detail = f"not offered, but could be over {', '.join(it.label for it in usable)}"
        fix = f"run with --fabric '{kind}:NAME?device={usable[0].device}'"
        return Finding(title, "note", detail, fix)
    first = candidates[0]
    return Finding(title, "note", f"not offered, and {first.label} {first.obstacle}", first.fix)


def has_verbs_library() -> bool:
    try:
        ctypes.CDLL(VERBS_LIBRARY)
    except OSError:
        return False
    return True


def _rdma(root: Path) -> list[Candidate]:
    return [
        Candidate(
            f"{port.device} port {port.number}",
            port.device,
            port.number,
            *_rdma_obstacle(root, port.is_active),
        )
        for port in rdma_ports(root)
    ]


def _rdma_obstacle(root: Path, is_active: bool) -> tuple[str | None, str | None]:
    if not is_active:
        return "is down", "bring its link up; `rdma link` shows it"
    if not has_verbs_library():
        return f"needs {VERBS_LIBRARY}", "install libibverbs1 and ibverbs-providers"
    if not any(map(_may_use, root.glob("dev/infiniband/uverbs*"))):
        fix = "modprobe ib_uverbs; give a container /dev/infiniband"
        return "cannot be opened through /dev/infiniband", fix
    if (limit := agent.locked_memory(root)).status != "ok":
        return "must lock every slab, and locked memory is limited", limit.fix
    return None, None


def _dax(root: Path) -> list[Candidate]:
    found = []
    for path in sorted(root.glob("sys/bus/dax/devices/dax*")):
        device, size_bytes = f"/dev/{path.name}", read_number(path / "size") or 0
        obstacle = _device_obstacle(root / device.lstrip("/"), size_bytes)
        if Path(os.path.realpath(path / "driver")).name == "kmem":
            fix = f"see `memtrade tiering`, or `daxctl reconfigure-device -m devdax {path.name}`"
            obstacle = "is in use as system RAM", fix
        found.append(Candidate(f"{device} ({format_size(size_bytes)})", device, None, *obstacle))
    return found


def _dax_by_path(root: Path, device: str) -> list[Candidate]:
    """A link to a device, or a file on a DAX file system, which sysfs does not list."""
    path = root / device.lstrip("/")
    if not os.access(path, os.F_OK):
        return []
    size_bytes = path.stat().st_size if path.is_file() else None
    return [Candidate(device, device, None, *_device_obstacle(path, size_bytes))]


def _ivshmem(root: Path) -> list[Candidate]:
    found = []
    for path in sorted(root.glob("sys/bus/pci/devices/*")):
        if [read_text(path / name).strip() for name in ("vendor", "device")] == IVSHMEM_IDS:
            memory = path / "resource2"
            size_bytes = memory.stat().st_size if memory.exists() else 0
            label = f"{path.name} ({format_size(size_bytes)})"
            found.append(Candidate(label, path.name, None, *_device_obstacle(memory, size_bytes)))
    return found


def _device_obstacle(path: Path, size_bytes: int | None) -> tuple[str | None, str | None]:
    if size_bytes is not None and size_bytes < SLAB_BYTES:
        return "is smaller than a slab", "make it larger than 64MiB"
    if not _may_use(path):
        return "cannot be opened", f"run the agent as root, or let its user write to {path}"
    return None, None


def _may_use(path: Path) -> bool:
    return os.access(path, os.R_OK | os.W_OK)
