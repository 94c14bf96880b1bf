"""Forgiving reads of kernel files, and the system's own tools run under a deadline."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from memtrade_protocol.errors import MemtradeError

TOOL_TIMEOUT_SECONDS = 120.0
KILL_TIMEOUT_SECONDS = 10.0
# Services and ordinary users often lack these on their PATH.
ADMIN_DIRECTORIES = ("/usr/local/sbin", "/usr/sbin", "/sbin")
PACKAGES = {"modprobe": "kmod", "insmod": "kmod", "rmmod": "kmod", "stat": "coreutils"}


class SwapFailed(MemtradeError):
    pass


def read_text(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """Lines of `name value`. Values in kB come back as bytes."""
    rows = re.findall(r"(?m)^([^\s:]+):?[ \t]+(\d+)( kB)?$", read_text(path))
    return {name: int(value) << (10 if unit else 0) for name, value, unit in rows}


def unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def run_tool(
    name: str,
    *arguments: object,
    timeout_seconds: float = TOOL_TIMEOUT_SECONDS,
    good_statuses: Collection[int] = (0,),
) -> str:
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *ADMIN_DIRECTORIES]))
    if found is None:
        raise SwapFailed(f"{name} is missing; install {PACKAGES.get(name, 'util-linux')}")
    process = subprocess.Popen(
        [found, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"LC_ALL": "C"},
        start_new_session=True,  # A second Ctrl-C must not cut the teardown short.
    )
    try:
        output, errors = process.communicate(timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        # A process stuck on a dead disk cannot be killed, and subprocess.run would wait for it.
        try:
            process.communicate(timeout=KILL_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise SwapFailed(f"{name} is stuck in the kernel; see dmesg") from None
        raise SwapFailed(f"{name} did not finish in {timeout_seconds:.0f}s; see dmesg") from None
    if process.returncode not in good_statuses:
        said = " ".join(os.fsdecode(errors).split())
        raise SwapFailed(said or f"{name} failed with status {process.returncode}")
    return os.fsdecode(output).strip()
