"""Runs `memtrade` commands in a guest without waiting for Python to start each time."""

import itertools
import json
import shlex
import sys

from tests.kernel.guest import Job
from tests.kernel.harvesting import PATIENCE_SECONDS, PROGRAMS

FIFO = "/run/fork-commands"
# Idle Python would otherwise be the first to be swapped, and that takes long.
CGROUP = "/sys/fs/cgroup/commands"


class ForkedCommands:
    """Unlike the guest's own jobs, it lasts from one test to the next."""

    def __init__(self, guest):
        self.guest = guest
        self._numbers = itertools.count()
        self._server = guest.start(
            f"mkdir {CGROUP}; echo 0 > {CGROUP}/memory.swap.max; echo 0 > {CGROUP}/cgroup.procs\n"
            f"setsid --fork {sys.executable} {PROGRAMS}/fork_commands.py {FIFO}"
        )
        assert self._server.wait().returncode == 0

    def wait_until_ready(self):
        said = self.guest.wait_until(
            lambda: self._server.stdout.endswith("\n") or self._server.stderr,
            "the imports",
            PATIENCE_SECONDS,
        )
        assert said is True, said

    def start(self, line, variables, setting=None):
        """`setting` names a function of programs/fork_commands.py, to be called first."""
        self.wait_until_ready()
        directory = self._server.directory / str(next(self._numbers))
        directory.mkdir()
        order = {"arguments": shlex.split(line), "variables": variables, "setting": setting}
        (directory / "command").write_text(json.dumps(order))
        self.guest.output(f"echo /scratch/{directory.relative_to(self.guest.scratch)} > {FIFO}")
        return Job(self.guest, line, directory)

    def close(self):
        if self.guest.alive:
            self.guest.output(f"echo 1 > {CGROUP}/cgroup.kill; rm {FIFO}")
            self.guest.output(f"until rmdir {CGROUP}; do sleep 0.2; done")
