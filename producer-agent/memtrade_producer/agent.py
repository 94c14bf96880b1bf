"""`memtrade producer run`: ties the store, the broker and the owner's commands together."""

import contextlib
import os
import queue
import signal
import time
from collections.abc import Callable

from memtrade_producer import control
from memtrade_producer.control import AgentStatus, Order
from memtrade_producer.link import BrokerLink
from memtrade_producer.settings import ProducerSettings
from memtrade_producer.state import StateDirectory
from memtrade_producer.store import StoreManager
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.models import Producer

TICK_SECONDS = 1.0
# Keeps a slabd that dies as soon as it starts from costing the owner a core.
SHORTEST_TICK_SECONDS = 0.05


def run(settings: ProducerSettings, on_serving: Callable[[Producer], object]) -> None:
    """Lend memory until SIGTERM or SIGINT. Call it from the main thread."""
    # Unlike an Event, this queue may be used from a signal handler. It carries "should we stop?"
    wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: wakes.put(True))

    def wake() -> None:
        if wakes.empty():
            wakes.put(False)

    broker = BrokerClient(settings.url, settings.token_text)
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(StateDirectory(settings.state_dir))
        store = StoreManager(settings, wake)
        link = BrokerLink(broker, settings, state, store, on_serving)
        link.start()
        stack.callback(link.leave)
        stack.callback(store.close)  # The memory goes back first; the broker may be slow.
        agent = _Agent(settings, broker.url, store, link)
        stack.enter_context(control.serving(state.path, agent.obey))
        while link.fatal is None:
            with contextlib.suppress(queue.Empty):
                if wakes.get(timeout=TICK_SECONDS):
                    return
            store.tick()
            time.sleep(SHORTEST_TICK_SECONDS)
        raise link.fatal


class _Agent:
    def __init__(
        self, settings: ProducerSettings, broker_url: str, store: StoreManager, link: BrokerLink
    ) -> None:
        self._settings = settings
        self._broker_url = broker_url
        self._store = store
        self._link = link

    def obey(self, order: Order) -> AgentStatus:
        notice = self._settings.notice if order.notice_seconds is None else order.notice_seconds
        if order.action == "drain":
            self._store.drain(notice)
        elif order.action == "reclaim":
            self._store.reclaim(order.size_bytes, notice, order.for_seconds)
        return self._status()

    def _status(self) -> AgentStatus:
        store, producer = self._store, self._link.producer
        slabd = store.slabd
        heartbeat = store.heartbeat(slabd)
        held = slabd.status
        status = AgentStatus(
            id=producer.id if producer else None,
            name=self._settings.name,
            state="active" if producer else "starting",
            address=producer.address if producer else None,
            broker_url=self._broker_url,
            broker_error=self._link.error,
            pid=os.getpid(),
            slabd_pid=slabd.pid,
            capacity_bytes=heartbeat.capacity_bytes,
            owner_bytes=heartbeat.owner_bytes,
            headroom_bytes=store.headroom_bytes,
            resident_bytes=heartbeat.resident_bytes,
            lendable_slabs=heartbeat.lendable_slabs,
            leased_slabs=held.held_slabs,
            revoking_slabs=held.held_slabs - held.staying_slabs,
            pressure_slabs=held.pressure_slabs,
            reclaimed_for_seconds=max(store.reclaimed_until_seconds - time.monotonic(), 0),
            grants=len(held.grants),
            traffic_bytes_per_second=heartbeat.traffic_bytes_per_second,
            earned_nanousd=producer.earned_nanousd if producer else None,
        )
        if store.drain_deadline_seconds is not None:
            status.state = "draining" if held.held_slabs else "drained"
        return status
