"""Runs services, and the real `memtrade producer harvest`, in a guest."""

import contextlib
import json
import signal
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
MEMTRADE = f"{sys.executable} -m memtrade_cli"
SERVICE = "/sys/fs/cgroup/service"
PATIENCE_SECONDS = 300


@contextlib.contextmanager
def swap_and_cgroup(guest, cgroup=SERVICE):
    guest.output(f"mkswap /dev/vda; swapon /dev/vda; mkdir {cgroup}")
    yield cgroup
    guest.kill_background()
    guest.output(f"swapoff /dev/vda; rmdir {cgroup}; rm -rf /run/harvester")


def start_in(guest, cgroup, command):
    return guest.start(f"echo $$ > {cgroup}/cgroup.procs; exec {command}")


def start_quarter_hot(guest, cgroup, size_mib):
    job = start_in(guest, cgroup, f"{guest.compile(PROGRAMS / 'quarter_hot.c')} {size_mib}")
    job.wait_for_output("ready")
    return job


def assert_intact(job):
    assert job.poll() is None
    result = job.stop(signal.SIGTERM, PATIENCE_SECONDS)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "intact")


class HarvestCommand:
    def __init__(self, guest, flags):
        self.guest = guest
        command = f"{MEMTRADE} producer harvest --json --state-dir /run/harvester {flags}"
        self.job = guest.start(f"exec {command}")

    @property
    def events(self):
        return [json.loads(line) for line in self.job.stdout.split("\n")[:-1]]

    def wait_for(self, condition):
        """The first event that meets it."""

        def found():
            assert self.job.poll() is None, self.job.stderr
            return next(filter(condition, self.events), None)

        try:
            return self.guest.wait_until(found, "the harvester", PATIENCE_SECONDS, 0.25)
        except TimeoutError:
            print(self.job.stdout, self.job.stderr)
            raise

    def stop(self):
        """The last event."""
        result = self.job.stop()
        assert result.returncode == 0, result.stderr
        return self.events[-1]
