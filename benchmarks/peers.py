"""The real servers that the benchmarks run against, each on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import redis

from memtrade_cli.local_market import LocalMarket

FETCHED_SERVERS = Path(__file__).parents[1] / ".tools/bin"
START_SECONDS = 30


@dataclass(frozen=True)
class RedisPeer:
    pid: int
    port: int
    client: Any

    @property
    def version(self) -> str:
        return f"Redis {self.client.info('server')['redis_version']}"


@contextmanager
def redis_server(environment: Mapping[str, str] | None = None) -> Iterator[RedisPeer]:
    """The fetched Redis if there is one, since a distribution's may be unable to defragment."""
    executable = shutil.which("redis-server", path=FETCHED_SERVERS) or shutil.which("redis-server")
    if executable is None:
        raise SystemExit("the benchmarks need redis-server: sudo apt-get install redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [executable, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    variables = {**os.environ, **(environment or {})}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, env=variables, stdout=subprocess.DEVNULL) as it,
        redis.Redis("127.0.0.1", port, socket_timeout=60) as client,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(client):
                if it.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{executable} did not start")
                time.sleep(0.05)
            yield RedisPeer(it.pid, port, client)
        finally:
            it.kill()


def _answers(client: Any) -> bool:
    try:
        return bool(client.ping())
    except redis.ConnectionError:
        return False


@contextmanager
def one_producer_market() -> Iterator[LocalMarket]:
    """One slab server, as there is one Redis."""
    with tempfile.TemporaryDirectory() as directory, LocalMarket(directory, producers=1) as market:
        yield market


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
