"""Silo as its tests see it: load it, move pages, read its counters."""

import signal
from pathlib import Path

PAGES_PER_MIB = 256
SYSFS = "/sys/block/silo0/silo"
CGROUP = "/sys/fs/cgroup/silo-test"
MAPPED_DISK = "/dev/mapper/under-silo"
PAGES_PROGRAM = Path(__file__).parent / "programs/silo_pages.c"

# Shell functions. Two files of random pages, "old" and "new", stand for two versions of the data.
# Starting a program is slow under emulation, so waiting uses builtins only.
PRELUDE = f"""
for f in old new; do [ -e /run/$f ] || head -c 2M /dev/urandom >/run/$f; done
[ -e /run/silence ] || mkfifo /run/silence
nap() {{ read -t $1 <>/run/silence || true; }}
put() {{ dd if=/run/$1 of=/dev/silo0 bs=$(($2 * 4096)) count=1 oflag=direct status=none; }}
holds() {{
    dd if=${{3-/dev/silo0}} bs=$(($2 * 4096)) count=1 iflag=direct status=none |
        cmp -n $(($2 * 4096)) - /run/$1
}}
await() {{ until [[ $(<{SYSFS}/$1) == $2 ]]; do nap 0.1; done; }}
tell() {{ echo $2 >{SYSFS}/$1; }}
"""


class Silo:
    def __init__(self, guest):
        self.guest = guest

    def shell(self, commands, timeout=120):
        return self.guest.output(PRELUDE + commands, timeout)

    def load(self, backing="/dev/vda", cooling_seconds=600, **more):
        settings = " ".join(f"{name}={value}" for name, value in more.items())
        self.shell(
            f"insmod {self.guest.silo_module} backing={backing} "
            f"cooling_seconds={cooling_seconds} {settings}"
        )

    def counters(self):
        lines = self.shell(f"cd {SYSFS}; for f in *_* hits misses; do echo $f $(<$f); done")
        return {name: int(value) for name, value in map(str.split, lines.splitlines())}

    def map_disk(self, target):
        """Makes MAPPED_DISK, of 16 MiB, or replaces its device-mapper target."""
        self.shell(f"""
            dm() {{ dmsetup --noudevsync "$@"; }}
            if [ -e {MAPPED_DISK} ]; then
                dm load under-silo --table '0 32768 {target}'; dm resume --nolockfs under-silo
            else
                modprobe dm-delay; dm create under-silo --table '0 32768 {target}'; dm mknodes
            fi""")

    def swap_on(self, device="/dev/silo0"):
        self.shell(f"mkswap -q {device}; swapon {device}; mkdir -p {CGROUP}")

    def start_pages(self, arguments, cgroup=CGROUP):
        program = self.guest.compile(PAGES_PROGRAM)
        job = self.guest.start(f"echo $$ >{cgroup}/cgroup.procs; exec {program} {arguments}")
        job.wait_for_output("ready", timeout=300)
        return job

    def page_out(self):
        """Leaves nothing of the test's cgroup in memory, not even in the swap cache."""
        self.shell(f"""
            until (($(<{CGROUP}/memory.current) < 1 << 20)); do
                echo 1G >{CGROUP}/memory.reclaim || nap 0.1
            done""")

    def clean_up(self):
        self.guest.kill_background()
        self.shell(f"""
            for device in /dev/silo0 /dev/vdb; do
                if [[ $(</proc/swaps) == *$device* ]]; then swapoff $device; fi
            done
            [ ! -e {SYSFS} ] || rmmod silo
            [ ! -e {MAPPED_DISK} ] || {{ dmsetup --noudevsync remove under-silo; dmsetup mknodes; }}
            [ ! -e {CGROUP} ] || rmdir {CGROUP}""")


def check_pages(job):
    """Has the program check all its pages, and returns the figure that it prints."""
    job.send_signal(signal.SIGUSR1)
    job.wait_for_output("intact", timeout=300)
    return float(job.stdout.split()[-1])
