"""Simulated producers: the agent's requests at the agent's pace, with no memory behind them.

Each has its own token, one connection for heartbeats and one for its long poll. HTTP is written by
hand, since a client library would cost more than the broker that is being measured.
"""

import asyncio
import json
import multiprocessing
import random
import resource
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import uvloop

from memtrade_producer import pacing
from memtrade_protocol.units import GIB, MIB, SLAB_BYTES

CAPACITY_BYTES = 64 * GIB
BANDWIDTH_BYTES_PER_SECOND = 125_000_000
ARRIVAL_SECONDS = 15


class Identity(NamedTuple):
    producer_id: str
    token: str
    lendable_slabs: int


@dataclass
class Log:
    """Times are on the monotonic clock, which all processes share."""

    heartbeats: list[tuple[float, float, float]] = field(default_factory=list)
    """When each was answered, how long that took, and how soon the next was asked for."""
    failures: list[float] = field(default_factory=list)


class _Link:
    def __init__(self, port: int, identity: Identity, log: Log) -> None:
        self._port, self._identity, self._log = port, identity, log
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, path: str, pace_seconds: float, body: str = "") -> Any:
        """Like the agent, it tries until it is answered."""
        request = (
            f"{method} /v1/producers/{self._identity.producer_id}/{path} HTTP/1.1\r\n"
            f"Host: broker\r\nAuthorization: Bearer {self._identity.token}\r\n"
            f"Idempotency-Key: {uuid.uuid4().hex}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        failures_in_a_row = 0
        while True:
            try:
                self._streams = self._streams or await asyncio.open_connection(
                    "127.0.0.1", self._port
                )
                reader, writer = self._streams
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                size = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
                reply = await reader.readexactly(size)
                if head.startswith(b"HTTP/1.1 200"):
                    return json.loads(reply)
            except (OSError, EOFError, RuntimeError):
                if self._streams:
                    self._streams[1].close()
                self._streams = None
            self._log.failures.append(time.monotonic())
            failures_in_a_row += 1
            await asyncio.sleep(pacing.retry_seconds(failures_in_a_row, pace_seconds))


class _Agent:
    def __init__(self, port: int, identity: Identity, log: Log) -> None:
        self._identity, self._log = identity, log
        self._heart, self._polls = _Link(port, identity, log), _Link(port, identity, log)
        self._usual_idle = random.uniform(0.2, 0.9)
        self._grants: list[dict[str, Any]] = []
        self._changed = asyncio.Event()
        self._pace_seconds = pacing.FIRST_HEARTBEAT_SECONDS

    async def run(self) -> None:
        await asyncio.sleep(random.uniform(0, ARRIVAL_SECONDS))
        version = self._take(await self._polls.call("GET", "grants", self._pace_seconds))
        await asyncio.gather(self._beat(), self._poll(version))

    async def _poll(self, version: int) -> None:
        wait_seconds = random.uniform(1, pacing.LONGEST_POLL_SECONDS)  # As if started long apart.
        while True:
            path = f"grants?after_version={version}&wait_seconds={wait_seconds}"
            version = self._take(await self._polls.call("GET", path, self._pace_seconds))
            wait_seconds = pacing.poll_seconds(self._pace_seconds)

    def _take(self, assignments: dict[str, Any]) -> int:
        grants = [
            {key: it[key] for key in ("grant_id", "slab_ids")} for it in assignments["grants"]
        ]
        if grants != self._grants:
            self._grants = grants
            self._changed.set()
        return int(assignments["version"])

    async def _beat(self) -> None:
        while True:
            self._changed.clear()
            started = time.monotonic()
            reply = await self._heart.call(
                "POST", "heartbeat", self._pace_seconds, json.dumps(self._report())
            )
            ended = time.monotonic()
            self._pace_seconds = reply["heartbeat_seconds"]
            self._log.heartbeats.append((ended, ended - started, self._pace_seconds))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pace_seconds):
                    await self._changed.wait()

    def _report(self) -> dict[str, Any]:
        """Every figure wavers, as a real machine's do."""
        free_bytes = self._identity.lendable_slabs * SLAB_BYTES + random.randrange(128 * MIB)
        return {
            "capacity_bytes": CAPACITY_BYTES,
            "owner_bytes": CAPACITY_BYTES - free_bytes,
            "lendable_slabs": free_bytes // SLAB_BYTES,
            "cpu_idle": min(max(random.gauss(self._usual_idle, 0.03), 0), 1),
            "bandwidth_bytes_per_second": BANDWIDTH_BYTES_PER_SECOND,
            "traffic_bytes_per_second": random.randrange(10_000_000) if self._grants else 0,
            "grants": self._grants,
        }


@contextmanager
def ready(identities: Sequence[Identity], log: Log) -> Iterator[tuple[int, Callable[[int], None]]]:
    """Yields the id of their process, and what starts them on a port. Fills `log` at the end."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(theirs, identities), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield process.pid or 0, ours.send
        ours.send("stop")
        seen: Log = ours.recv()
        log.heartbeats += seen.heartbeats
        log.failures += seen.failures
    finally:
        process.kill()
        process.join()


def _main(parent: Connection, identities: Sequence[Identity]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def run() -> None:
        log = Log()
        parent.send("ready")
        port = parent.recv()
        async with asyncio.TaskGroup() as agents:
            for identity in identities:
                agents.create_task(_Agent(port, identity, log).run())
            await asyncio.to_thread(parent.recv)
            parent.send(log)

    uvloop.run(run())
