"""What the agent itself needs, if it is run as the doctor was."""

import re
from pathlib import Path

from memtrade_producer.doctor.finding import Finding
from memtrade_producer.harvest.targets import systemd_is_running
from memtrade_producer.kernel import read_counters, read_text
from memtrade_producer.service.files import refuse_copied_identity
from memtrade_producer.settings import ProducerSettings
from memtrade_producer.slabd import SlabdFailed, find_slabd
from memtrade_producer.swap.system import find_tool
from memtrade_protocol.errors import BrokerUnavailable, MemtradeError
from memtrade_protocol.units import format_size

BROKER_TIMEOUT_SECONDS = 5.0
CAP_IPC_LOCK = 14
CAP_SYS_ADMIN = 21


def _has_capability(root: Path, bit: int) -> bool:
    found = re.search(r"(?m)^CapEff:\s*([0-9a-f]+)", read_text(root / "proc/self/status"))
    return found is not None and bool(int(found[1], 16) >> bit & 1)


def privileges(root: Path) -> Finding:
    is_root = read_counters(root / "proc/self/status").get("Uid") == 0
    if is_root and _has_capability(root, CAP_SYS_ADMIN):
        return Finding("privileges", "ok", "root")
    if is_root:
        detail = "root without CAP_SYS_ADMIN, as in a container: cannot set up swap"
        return Finding("privileges", "note", detail, "run the agent on the host")
    detail = "not root: can lend unallocated memory and harvest its own cgroups, not set up swap"
    return Finding("privileges", "note", detail, "run the agent as root for the rest")


def locked_memory(root: Path) -> Finding:
    found = re.search(r"(?m)^Max locked memory\s+(\S+)", read_text(root / "proc/self/limits"))
    limit = found[1] if found else ""
    if limit == "unlimited" or _has_capability(root, CAP_IPC_LOCK):
        return Finding("locked memory", "ok", "unlimited, so leased slabs stay out of swap")
    size = format_size(int(limit)) if limit.isdecimal() else "an unknown size"
    detail = f"limited to {size}; leased slabs beyond that can be swapped out"
    fix = "set LimitMEMLOCK=infinity in the agent's unit, or `ulimit -l unlimited`"
    return Finding("locked memory", "warning", detail, fix)


def cgroup_manager(root: Path) -> Finding:
    if systemd_is_running(root):
        return Finding("cgroup manager", "ok", "systemd, so services can be named with --unit")
    if find_tool("cgcreate") and find_tool("cgexec"):
        return Finding("cgroup manager", "ok", "cgroup-tools; name services with --cgroup")
    detail = "neither systemd nor cgroup-tools; name services with --cgroup"
    fix = "install cgroup-tools to start a command in a cgroup of its own"
    return Finding("cgroup manager", "note", detail, fix)


def slabd() -> Finding:
    try:
        return Finding("slabd", "ok", find_slabd())
    except SlabdFailed:
        return Finding("slabd", "failure", "not beside Python or on PATH", "reinstall memtrade")


def broker(settings: ProducerSettings) -> Finding:
    try:
        refuse_copied_identity(settings)
        with settings.connect(timeout_seconds=BROKER_TIMEOUT_SECONDS) as client:
            role = client.own_token().role
    except BrokerUnavailable as error:
        return Finding("broker", "failure", str(error), "check MEMTRADE_URL and the network")
    except MemtradeError as error:
        return Finding("broker", "failure", str(error), "check MEMTRADE_URL and MEMTRADE_TOKEN")
    if role in ("enrolment", "consumer"):
        fix = "give an enrolment token to `memtrade producer join`, or use a producer's"
        return Finding("broker", "failure", f"a token with the {role} role cannot lend", fix)
    return Finding("broker", "ok", f"{client.url} accepts the token")
