"""`memtrade producer run`: ties together the store, the harvester, the broker and the owner."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from functools import partial

from memtrade_producer import control
from memtrade_producer.control import AgentStatus, Order
from memtrade_producer.harvest.loop import Harvest, harvesting, plan_harvest
from memtrade_producer.harvest.reports import Event
from memtrade_producer.journal import Journal
from memtrade_producer.link import BrokerLink
from memtrade_producer.settings import ProducerSettings
from memtrade_producer.state import StateDirectory
from memtrade_producer.store import StoreManager
from memtrade_producer.stores.site import Site, prepared_site
from memtrade_producer.swap import managed_swap
from memtrade_producer.waiting import Waiter
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.models import Producer

TICK_SECONDS = 1.0
# Keeps a slabd that dies as soon as it starts from costing the owner a core.
SHORTEST_TICK_SECONDS = 0.05

log = logging.getLogger(__name__)


def run(settings: ProducerSettings, on_serving: Callable[[Producer], object]) -> None:
    """Lend memory until a signal asks us to stop. Call it from the main thread."""
    waiter = Waiter()
    broker = BrokerClient(settings.url, settings.token_text)
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(StateDirectory(settings.state_dir))
        journal = stack.enter_context(Journal(state.path, settings.kernel_root))
        # This may move the agent to another cgroup, so it comes before any child is started.
        site = stack.enter_context(prepared_site(settings))
        # At boot, the agent may well start before the services do.
        plan = plan_harvest(settings, must_run=False)
        stack.enter_context(managed_swap(settings, journal))
        harvest = stack.enter_context(harvesting(settings, plan, journal, _log, waiter.wake))
        stack.enter_context(harvest.running())
        store = StoreManager(settings, waiter.wake, harvest, site)
        link = BrokerLink(broker, settings, state, store, partial(_announce, site, on_serving))
        link.start()
        stack.callback(link.leave)
        stack.callback(store.close)  # The memory goes back first; the broker may be slow.
        agent = _Agent(settings, broker.url, store, link, harvest)
        stack.enter_context(control.serving(state.path, agent.obey))
        while (fatal := link.fatal or harvest.fatal) is None:
            if waiter.should_stop(TICK_SECONDS):
                return
            store.tick()
            for command in harvest.commands:
                command.poll()  # Or one that has ended would stay a zombie.
            time.sleep(SHORTEST_TICK_SECONDS)
        raise fatal


def _announce(
    site: Site | None, on_serving: Callable[[Producer], object], producer: Producer
) -> None:
    """Nothing is logged before the broker accepts us, so that a mistake is told in one line."""
    if site:
        log.info("redis leases will run %s", site.program)
    else:
        log.info("offering only slabs, and no redis leases; `memtrade producer doctor` says why")
    on_serving(producer)


def _log(event: Event) -> None:
    log.log(logging.WARNING if event.event == "warning" else logging.INFO, "%s", event.text)


class _Agent:
    def __init__(
        self,
        settings: ProducerSettings,
        broker_url: str,
        store: StoreManager,
        link: BrokerLink,
        harvest: Harvest,
    ) -> None:
        self._settings = settings
        self._broker_url = broker_url
        self._store = store
        self._link = link
        self._harvest = harvest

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
            kinds=heartbeat.kinds,
            stores=held.stores,
            services=self._harvest.statuses,
        )
        if store.drain_deadline_seconds is not None:
            status.state = "draining" if held.held_slabs else "drained"
        return status
