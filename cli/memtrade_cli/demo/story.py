"""The demo's steps. Each checks what it claims, and returns its part of the JSON report."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

import memtrade
from memtrade_cli.amounts import format_price, format_slabs
from memtrade_cli.demo.bill import Bill, settle
from memtrade_cli.demo.inspection import Holding, inspect_grant
from memtrade_cli.demo.narrator import Narrator
from memtrade_cli.demo.workload import (
    PLAINTEXT_MARKER,
    CheckedReader,
    DemoFailed,
    Workload,
    value_for,
)
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import (
    MIB,
    SLAB_BYTES,
    counted,
    format_duration,
    format_size,
    format_usd,
)

PRODUCERS = 3
# One fewer, so that there is a machine to move to.
SPREAD = 2
LEND_BYTES = 256 * MIB
CACHE_BYTES = 256 * MIB
NOTICE_SECONDS = 10
RECOVERY_TIMEOUT_SECONDS = 90
BATCH_REQUESTS = 500
# Bounds the time that checking takes after a very large trace.
MAX_REREAD_KEYS = 50_000

Protection = Literal["encrypt", "integrity", "none"]


def run_demo(
    workload: Workload, limit_seconds: float, protection: Protection, narrator: Narrator
) -> dict[str, Any]:
    started = time.monotonic()
    with ExitStack() as running:
        market = _start_market(running, narrator)
        broker = running.enter_context(BrokerClient(market.url, market.consumer_token))
        client = running.enter_context(memtrade.Client(market.url, market.consumer_token))
        narrator.step(f"Lease {format_size(CACHE_BYTES)} as a cache")
        with client.cache(
            CACHE_BYTES,
            duration="10m",
            protection=protection,
            spread=SPREAD,
            name="demo",
            timeout="30s",  # On a busy machine, a slow read must not pass for a lost entry.
        ) as cache:
            story = _Story(market, broker, cache, CheckedReader(cache), narrator)
            lease_id = cache.lease_id
            report: dict[str, Any] = {"lease_id": lease_id, "protection": protection}
            report["placement_slabs"] = story.show_placement()
            report["workload"] = story.run_workload(workload, limit_seconds)
            report["holdings"] = holdings = story.inspect_producers(protection)
            fullest = max(holdings, key=lambda holding: holding.nonzero_bytes)
            report["recovery"] = story.take_back_and_recover(fullest.producer_id)
            report["values_checked"] = story.reader.hits
            report["cache"] = cache.stats()
        report["bill"] = _show_bill(settle(market, lease_id), narrator)
    report["seconds"] = seconds = time.monotonic() - started
    narrator.close(f"Done in {format_duration(seconds)}. For a market that stays up: memtrade up")
    return report


def _start_market(running: ExitStack, narrator: Narrator) -> LocalMarket:
    narrator.step("Start a market on this machine")
    directory = running.enter_context(tempfile.TemporaryDirectory(prefix="memtrade-demo-"))
    with narrator.progress("starting"):
        market = running.enter_context(LocalMarket(directory, PRODUCERS, LEND_BYTES))
    offer = f"lends up to {format_size(LEND_BYTES)}"
    narrator.table(
        [("broker", f"pid {market.broker_pid}", market.url)]
        + [(producer.name, f"pid {producer.pid}", offer) for producer in market.producers]
    )
    return market


@dataclass
class _Story:
    market: LocalMarket
    broker: BrokerClient
    cache: memtrade.Cache
    reader: CheckedReader
    narrator: Narrator

    def _lease(self) -> models.Lease:
        return self.broker.lease(self.cache.lease_id)

    def _name(self, producer_id: str) -> str:
        return self.market.producer(producer_id).name

    def show_placement(self) -> dict[str, int]:
        slabs = {producer.name: 0 for producer in self.market.producers}
        for grant in self._lease().grants:
            slabs[self._name(grant.producer_id)] += grant.slabs
        self.narrator.table(
            [(name, format_slabs(count) if count else None) for name, count in slabs.items()]
        )
        return slabs

    def run_workload(self, workload: Workload, limit_seconds: float) -> dict[str, Any]:
        self.narrator.step("Run a workload")
        self.narrator.say(f"{workload.source}: read each key, and write it after a miss.")
        reader, started, shown = self.reader, time.monotonic(), 0.0
        with self.narrator.progress("requests", 1) as advance:
            while shown < 1 and (batch := list(islice(workload.keys, BATCH_REQUESTS))):
                for key in batch:
                    reader.request(key)
                by_time = (time.monotonic() - started) / limit_seconds
                done = max(by_time, reader.requests / (workload.requests or float("inf")))
                advance(done - shown)
                shown = done
            self.cache.sync()
            advance(1)
        seconds = time.monotonic() - started
        complete = next(workload.keys, None) is None
        if not complete:
            self.narrator.say(
                f"Replayed only the first {counted(reader.requests, 'request')}; "
                "raise --time-limit for more.",
                "yellow",
            )
        self.narrator.say(
            f"{counted(reader.requests, 'request')} for {counted(len(reader.versions), 'key')} "
            f"in {format_duration(seconds)}: {reader.hits / reader.requests:.1%} hits, "
            f"{format_size(self.cache.stats().payload_bytes)} stored."
        )
        self.narrator.confirm(f"Checked {counted(reader.hits, 'value')} read back: none was wrong.")
        return {
            "source": workload.source,
            "complete": complete,
            "requests": reader.requests,
            "keys": len(reader.versions),
            "hits": reader.hits,
            "misses": reader.requests - reader.hits,
            "seconds": seconds,
        }

    def inspect_producers(self, protection: Protection) -> list[Holding]:
        self.narrator.step("Look at what the producers hold")
        grants = sorted(self._lease().grants, key=lambda grant: self._name(grant.producer_id))
        total_bytes = sum(len(grant.slab_ids) for grant in grants) * SLAB_BYTES
        with self.narrator.progress("raw slabs", total_bytes) as advance:
            holdings = [inspect_grant(grant, advance) for grant in grants]
        written = value_for(*next(iter(self.reader.versions.items())))
        self.narrator.table(
            [("we wrote", _preview(written))]
            + [
                (self._name(holding.producer_id), _preview(bytes.fromhex(holding.sample_hex)))
                for holding in holdings
            ]
        )
        # Finding no plaintext would prove nothing if the data were somewhere else.
        if sum(each.nonzero_bytes for each in holdings) < 0.9 * self.cache.stats().payload_bytes:
            raise DemoFailed("the producers hold less than the cache has stored; please report it")
        matches = sum(holding.plaintext_matches for holding in holdings)
        finding = (
            f'"{PLAINTEXT_MARKER.decode()}" occurs {counted(matches, "time")} '
            f"in all {format_size(total_bytes)}"
        )
        if protection != "encrypt":
            self.narrator.say(f"Not encrypted: {finding}.", "yellow")
        elif matches:
            raise DemoFailed(f"a producer holds plaintext: {finding}; please report it")
        else:
            self.narrator.confirm(f"Only ciphertext: {finding}.")
        return holdings

    def take_back_and_recover(self, producer_id: str) -> dict[str, Any]:
        name = self._name(producer_id)
        self.narrator.step(f"The owner of {name} takes its memory back")
        keys = list(islice(reversed(self.reader.versions), MAX_REREAD_KEYS))
        with self.narrator.progress("counting entries"):
            present = [key for key in keys if self.reader.read(key)]
        resident_before_bytes = self._resident_bytes(producer_id)
        self.narrator.say(
            f"memtrade producer reclaim {LEND_BYTES // MIB}MiB --notice {NOTICE_SECONDS}s", "dim"
        )
        self.market.reclaim(producer_id, LEND_BYTES, f"{NOTICE_SECONDS}s")
        started = time.monotonic()
        with self.narrator.progress("moving data, still reading"):
            reads = self._read_until(present, lambda: self._has_left(producer_id))
        seconds = time.monotonic() - started
        resident_after_bytes = self._resident_bytes(producer_id)
        self.narrator.confirm(
            f"Its slabs took {format_size(resident_before_bytes)} of memory; "
            f"{format_duration(seconds)} later they take {format_size(resident_after_bytes)}."
        )
        return {
            "producer": name,
            "seconds": seconds,
            "resident_before_bytes": resident_before_bytes,
            "resident_after_bytes": resident_after_bytes,
            "reads_meanwhile": reads,
        } | self._show_recovery(present, reads)

    def _show_recovery(self, keys: Sequence[str], reads_meanwhile: int) -> dict[str, Any]:
        self.narrator.step("The consumer has recovered")
        placement = self.show_placement()
        with self.narrator.progress("reading again"):
            kept = sum(self.reader.read(key) for key in keys)
        self.narrator.say(
            f"Entries moved to new slabs: {self.cache.stats().moved_entries:,}. "
            f"Reads answered meanwhile: {reads_meanwhile:,}."
        )
        lost = f" The other {len(keys) - kept:,} became misses." if kept < len(keys) else ""
        self.narrator.confirm(f"Read {len(keys):,} again: {kept:,} are there and correct.{lost}")
        return {"placement_slabs": placement, "entries_reread": len(keys), "entries_kept": kept}

    def _read_until(self, keys: Sequence[str], finished: Callable[[], bool]) -> int:
        deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
        endless, reads, moved_entries = cycle(keys), 0, 0
        while not finished():
            if time.monotonic() > deadline:
                raise DemoFailed(
                    f"the lease was not whole again in {RECOVERY_TIMEOUT_SECONDS}s; "
                    f"the demo needs about {format_size(4 * CACHE_BYTES)} of free memory"
                )
            # Asking the broker and the producer costs far more than a read, so ask seldom.
            pause_ends = time.monotonic() + 0.25
            earlier, moved_entries = moved_entries, self.cache.stats().moved_entries
            has_moved = 0 < earlier == moved_entries
            while time.monotonic() < pause_ends and keys:
                self.reader.read(next(endless))
                reads += 1
                if has_moved:  # The rest of the notice need not cost a core.
                    time.sleep(0.001)
        return reads

    def _has_left(self, producer_id: str) -> bool:
        lease = self._lease()
        return (
            not any(grant.slab_ids for grant in lease.grants if grant.producer_id == producer_id)
            and lease.granted_slabs == lease.slabs == self.cache.stats().slabs
            and self._resident_bytes(producer_id) == 0
        )

    def _resident_bytes(self, producer_id: str) -> int:
        return int(self.market.producer_status(producer_id)["resident_bytes"])


def _preview(data: bytes) -> str:
    if not data:
        return "(nothing written there yet)"
    return "".join(chr(byte) if 32 <= byte < 127 else "." for byte in data[:48])


def _show_bill(bill: Bill, narrator: Narrator) -> Bill:
    narrator.step("Release the lease and settle up")
    price = f"at {format_price(bill.price_nanousd_per_gib_hour)}"
    earnings = [(name, "earned", amount, "") for name, amount in bill.earned_nanousd.items()]
    rows = [
        ("consumer", "paid", bill.spent_nanousd, price),
        *earnings,
        ("broker", "kept", bill.commission_nanousd, "as commission"),
    ]
    narrator.table([(who, verb, format_usd(amount), note) for who, verb, amount, note in rows])
    narrator.confirm(f"The ledger's {bill.ledger_entries} entries sum to zero.")
    return bill
