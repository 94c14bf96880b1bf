"""Sets up zram or Silo as swap, only when the owner's settings ask for it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shutil
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from memtrade_producer.kernel import PAGE_BYTES
from memtrade_producer.swap.changes import (
    BLANK_BYTES,
    LABEL,
    ActiveSwap,
    FormattedDevice,
    LoadedModule,
    LoopDevice,
    SwapChange,
    SwapFile,
    ZramDevice,
    inode_of,
    signature_of,
)
from memtrade_producer.swap.settings import SwapPlan, SwapSettings
from memtrade_producer.swap.system import SwapFailed, run_tool
from memtrade_protocol.units import format_size

if TYPE_CHECKING:
    from memtrade_producer.journal import Journal

# Above disks (negative) and distributions' own zram (100), so that harvested pages come here.
PRIORITY = 200
DEVICE_TIMEOUT_SECONDS = 30.0
SILO_DEVICE = Path("/dev/silo0")
SWAP_MAGIC = b"SWAPSPACE2"

log = logging.getLogger(__name__)


@contextlib.contextmanager
def managed_swap(settings: SwapSettings, journal: Journal) -> Iterator[None]:
    """Enter it even with no `swap` setting: it also removes the swap that an earlier run left."""
    plan = settings.swap_plan
    if not _adopt(plan, journal):
        left = journal.undo_all(lambda change: isinstance(change, SwapChange)).left
        if plan and left:
            log.warning("%s is not set up while the earlier swap remains", plan)
        elif plan:
            _set_up(plan, settings, journal)
    try:
        yield
    finally:
        # Limits go first: pages could not come back from swap while those stand.
        journal.undo_all()


def _adopt(plan: SwapPlan | None, journal: Journal) -> bool:
    for change in journal.changes:
        if isinstance(change, ActiveSwap) and change.setting == str(plan) and change.area():
            log.info("adopted %s from an earlier run", change)
            return True
    return False


def _set_up(plan: SwapPlan, settings: SwapSettings, journal: Journal) -> None:
    if os.geteuid() != 0:
        raise SwapFailed(f"setting up {plan} needs root; run as root, or drop the swap setting")
    try:
        device = _zram(plan, journal) if plan.kind == "zram" else _silo(plan, settings, journal)
        inode = Path("/sys/block", device.name).stat().st_ino
        journal.record(ActiveSwap(device=device, inode=inode, setting=str(plan)))
        run_tool("swapon", "--priority", PRIORITY, device)
    except BaseException as error:
        journal.undo_all(lambda change: isinstance(change, SwapChange))
        if isinstance(error, OSError):
            cause = ": ".join(str(part) for part in (error.filename, error.strerror) if part)
            raise SwapFailed(
                f"cannot set up {plan} ({cause}); see `memtrade producer doctor`"
            ) from error
        raise
    log.info("swapping to %s (%s)", device, plan)


def _zram(plan: SwapPlan, journal: Journal) -> Path:
    if not Path("/sys/class/zram-control").exists():
        _load(journal, "zram", "modprobe", "zram", "num_devices=0")
    free = next(n for n in itertools.count() if not Path(f"/sys/block/zram{n}").exists())
    expected = ZramDevice(number=free)
    journal.record(expected)
    number = int(Path("/sys/class/zram-control/hot_add").read_text())
    directory = Path(f"/sys/block/zram{number}")
    journal.record(ZramDevice(number=number, inode=inode_of(directory)), replacing=expected)
    (directory / "disksize").write_text(str(plan.size_bytes))
    device = _await_device(Path("/dev", directory.name))
    run_tool("mkswap", "--label", LABEL, device)
    return device


def _silo(plan: SwapPlan, settings: SwapSettings, journal: Journal) -> Path:
    if Path("/sys/module/silo").exists():
        raise SwapFailed(
            "Silo is loaded already, and not by this agent; drop the swap setting to use it "
            "as it is, or unload it"
        )
    # The header goes straight to the backing store, where it marks that as ours after a power cut.
    backing = _file(plan, journal) if plan.kind == "silo_file" else _device(plan.path, journal)
    load = ("insmod", settings.silo_module) if settings.silo_module else ("modprobe", "silo")
    cooling_seconds = settings.silo_cooling_seconds
    _load(journal, "silo", *load, f"backing={backing}", f"cooling_seconds={cooling_seconds}")
    return _await_device(SILO_DEVICE)


def _device(named: Path, journal: Journal) -> Path:
    device = named.resolve()
    if not device.is_block_device():
        raise SwapFailed(f"{named} is not a block device; lsblk lists them")
    if reason := _why_not_blank(device):
        raise SwapFailed(f"{named} {reason}, so it is left alone; name a blank device or a file")
    header = FormattedDevice(path=device, uuid=str(uuid.uuid4()))
    journal.record(header)
    run_tool("mkswap", "--label", LABEL, "--uuid", header.uuid, device)
    return device


def _why_not_blank(device: Path) -> str | None:
    try:
        # The kernel refuses O_EXCL if the device or a partition is mounted, held or swapped to.
        with os.fdopen(os.open(device, os.O_RDONLY | os.O_EXCL), "rb") as opened:
            start = opened.read(BLANK_BYTES)
    except OSError as error:
        return f"is in use or unreadable ({error.strerror})"
    found = signature_of(device)
    if (found.get("TYPE"), found.get("LABEL"), found.get("PTTYPE")) == ("swap", LABEL, None):
        return None
    if "TYPE" in found or "PTTYPE" in found:
        return f"holds {found.get('TYPE', 'a partition table')}"
    return "holds data of an unknown kind" if any(start) else None


def _file(plan: SwapPlan, journal: Journal) -> Path:
    path = plan.path.parent.resolve() / plan.path.name
    if os.path.lexists(path):
        raise SwapFailed(f"{path} exists, so it is left alone; name a file that does not")
    if (free_bytes := shutil.disk_usage(path.parent).free) < plan.size_bytes:
        raise SwapFailed(f"{path.parent} has {format_size(free_bytes)} free; give a smaller size")
    if run_tool("stat", "--file-system", "--format=%T", path.parent) in ("tmpfs", "ramfs"):
        raise SwapFailed(f"{path.parent} is itself in memory; name a file on a disk")
    file = SwapFile(path=path, uuid=str(uuid.uuid4()))
    journal.record(file)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as opened:
        opened.write(_swap_header(plan.size_bytes, uuid.UUID(file.uuid)))
        opened.flush()
        # Swapping into a hole would need memory and disk space just when there is none.
        os.posix_fallocate(opened.fileno(), 0, plan.size_bytes)
        os.fsync(opened.fileno())
    if not Path("/sys/module/loop").exists():
        _load(journal, "loop", "modprobe", "loop")
    journal.record(LoopDevice(file=path))
    # Without direct I/O, evicted pages would only move to the page cache.
    return Path(run_tool("losetup", "--find", "--show", "--direct-io=on", path))


def _swap_header(size_bytes: int, identity: uuid.UUID) -> bytes:
    """As mkswap would write it, but that needs a full-sized file, which a crash could orphan."""
    fields = struct.pack("=III", 1, size_bytes // PAGE_BYTES - 1, 0) + identity.bytes
    start = bytes(1024) + fields + LABEL.encode()
    header = start.ljust(PAGE_BYTES - len(SWAP_MAGIC), b"\0") + SWAP_MAGIC
    return header.ljust(BLANK_BYTES, b"\0")  # blkid overlooks swap in a very small file.


def _load(
    journal: Journal, name: Literal["silo", "zram", "loop"], tool: str, *arguments: object
) -> None:
    intended = LoadedModule(name=name)
    journal.record(intended)
    try:
        run_tool(tool, *arguments)
    except SwapFailed as error:
        raise SwapFailed(f"cannot load {name} ({error}); see `memtrade producer doctor`") from error
    inode = inode_of(Path("/sys/module", name))
    journal.record(LoadedModule(name=name, inode=inode), replacing=intended)


def _await_device(device: Path) -> Path:
    deadline_seconds = time.monotonic() + DEVICE_TIMEOUT_SECONDS
    while not device.is_block_device():
        if time.monotonic() > deadline_seconds:
            raise SwapFailed(f"{device} did not appear; in a container, share the host's /dev")
        time.sleep(0.05)
    return device
