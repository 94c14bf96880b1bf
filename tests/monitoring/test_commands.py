"""What the installed sysstat and procps print about this machine, in several locales."""

import os
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from memtrade_sim.memory_trace import TraceOptions, read_memory_trace

LOCALES = ["en_US", "en_GB", "de_DE", "ja_JP"]
TOTAL_BYTES = int(re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
SADC = "/usr/lib/sysstat/sadc"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the locales, and sysstat's samples from a restart until after midnight."""
    folder = tmp_path_factory.mktemp("commands")
    commands = [f"localedef -i {it} -f UTF-8 ./{it}" for it in LOCALES]
    commands.append(f"faketime '2025-03-13 23:45:30' {SADC} sa")
    for time in ["13 23:50:30", "13 23:55:30", "14 00:00:30", "14 00:05:30"]:
        commands.append(f"sleep 1; faketime '2025-03-{time}' {SADC} 1 1 sa")
    subprocess.run(
        " && ".join(commands), shell=True, cwd=folder, check=True, env=os.environ | {"TZ": "UTC"}
    )
    return folder


def read(folder, locale, command, **options):
    environment = os.environ | {"LOCPATH": str(folder), "LC_ALL": locale, "TZ": "UTC"}
    subprocess.run(f"({command}) > out", shell=True, cwd=folder, env=environment, check=True)
    [machine] = read_memory_trace(folder / "out", TraceOptions(**options)).machines
    return machine


@pytest.mark.parametrize("locale", ["C", *LOCALES])
@pytest.mark.parametrize(
    "command",
    [
        "sar -r -f sa",
        "sar -A -f sa",
        "sar -rh -f sa",
        "sadf sa -- -r",
        "sadf -d sa -- -A",
        "sadf -dU sa -- -r",
        "sadf -j sa -- -r",
    ],
)
def test_sysstat(folder, locale, command):
    machine = read(folder, locale, command)
    rows = subprocess.check_output(["sadf", folder / "sa", "--", "-r"], text=True)
    shares = [int(it) * 1024 / TOTAL_BYTES for it in re.findall(r"kbavail\t(\d+)", rows)]
    error = 0.05 if "-rh" in command else 0.005
    assert machine.start_seconds == datetime(2025, 3, 13, 23, 55, tzinfo=UTC).timestamp()
    assert machine.capacity_bytes == pytest.approx(TOTAL_BYTES, rel=error)
    assert machine.free_share.tolist() == pytest.approx(shares, rel=error)


@pytest.mark.parametrize("locale", ["C", *LOCALES])
@pytest.mark.parametrize(
    "command", ["free", "free -b", "free -mwt", "free -hl", "vmstat -t", "vmstat -w -S M"]
)
def test_procps(folder, locale, command):
    options = {"capacity_bytes": TOTAL_BYTES} if "vmstat" in command else {}
    machine = read(folder, locale, f"date -Is; {command}", **options)
    available = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    assert machine.capacity_bytes == pytest.approx(
        TOTAL_BYTES, rel=0.1 if "-h" in command else 0.001
    )
    assert machine.free_share[0] == pytest.approx(available / TOTAL_BYTES, abs=0.1)
    assert machine.start_seconds == pytest.approx(datetime.now(UTC).timestamp(), abs=400)
