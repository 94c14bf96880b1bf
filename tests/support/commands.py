"""Runs the real `memtrade` command, and watches the processes that it leaves."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MEMTRADE = [sys.executable, "-m", "memtrade_cli"]
DEADLINE_SECONDS = 120


class Shell:
    """A user's shell with some variables set."""

    def __init__(self, **variables):
        self.variables = variables

    def attempt(self, *arguments):
        return subprocess.run(
            [*MEMTRADE, *map(str, arguments)],
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )

    def run(self, *arguments):
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def complaint(self, *arguments):
        """The one line with which the command must fail."""
        result = self.attempt(*arguments)
        assert result.returncode > 0, result.stdout
        assert result.stderr.startswith("error: "), result.stderr
        assert result.stderr.count("\n") == 1, result.stderr
        return result.stderr


def eventually(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_running(pid):
    """A zombie has ended, even if nothing has collected it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
