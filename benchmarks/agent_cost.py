"""What the agent and slabd cost their machine while they hold a lease that nobody is using.

The slabs are empty, so resident memory is all overhead. The broker's cost is not included.
"""

import time
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.peers import cpu_seconds, one_producer_market, resident_bytes
from memtrade_producer.control import AgentStatus, Order, ask
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.models import LeaseCreate
from memtrade_protocol.units import MIB

LEASED_SLABS = 4
SETTLE_SECONDS = 5.0
MEASURED_SECONDS = 60
TARGET_CPU_PERCENT = 1.0
TARGET_RESIDENT_MIB = 80.0


def _status(state_dir: Path) -> AgentStatus:
    status = ask(state_dir, Order(action="status"))
    assert isinstance(status, AgentStatus)
    return status


def measure() -> list[Figure]:
    with one_producer_market() as market, BrokerClient(market.url, market.consumer_token) as broker:
        broker.create_lease(LeaseCreate(slabs=LEASED_SLABS, duration_seconds=3600))
        time.sleep(SETTLE_SECONDS)
        state_dir = market.producers[0].state_dir
        status = _status(state_dir)
        pids = [status.pid, status.slabd_pid]
        before, started = [cpu_seconds(pid) for pid in pids], time.monotonic()
        samples = []
        for _ in range(MEASURED_SECONDS):
            time.sleep(1)
            samples.append([resident_bytes(pid) / MIB for pid in pids])
        seconds = time.monotonic() - started
        cpu = [
            100 * (cpu_seconds(pid) - at) / seconds for pid, at in zip(pids, before, strict=True)
        ]
        assert _status(state_dir).leased_slabs == LEASED_SLABS
    peak = max(samples, key=sum)
    return [
        Figure(
            "idle agent and slabd, % of a core",
            sum(cpu),
            f"agent {cpu[0]:.2f}%, slabd {cpu[1]:.2f}%, over {seconds:.0f} s",
            at_most=TARGET_CPU_PERCENT,
        ),
        Figure(
            "idle agent and slabd, resident MiB",
            sum(peak),
            f"agent {peak[0]:.1f} MiB, slabd {peak[1]:.1f} MiB, at the peak",
            at_most=TARGET_RESIDENT_MIB,
        ),
    ]
