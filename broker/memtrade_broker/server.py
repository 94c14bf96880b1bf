"""Runs the broker until it is told to stop."""

import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import uvicorn

from memtrade_broker import jobs
from memtrade_broker.app import create_app
from memtrade_broker.market import Market
from memtrade_broker.migrations import migrate
from memtrade_broker.pricing.pricer import Pricer
from memtrade_broker.settings import BrokerSettings, split_host_port
from memtrade_protocol.errors import MemtradeError

SHUTDOWN_SECONDS = 5
# Longer than the usual load balancer's 60 s, so that it is the one to close an idle connection.
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, market: Market, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(market),
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._market = market
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._market.watchers.close()
        await super().shutdown(sockets)


def serve(settings: BrokerSettings, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` gets the URL once requests are answered."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("memtrade_broker").setLevel(logging.INFO)
    _allow_many_connections()
    with _listen(settings.listen) as listener, closing(Market(settings)) as market:
        pricer = Pricer(market)
        migrate(market.database, only_if_empty=True)
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        server = Server(market, lambda: on_ready(url))
        # uvicorn raises the signal again once it has stopped, which would skip our own clean-up.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        logging.getLogger(__name__).info("using the database %s", market.database.name)
        with market.database.explaining_failure(), jobs.running(market, pricer):
            server.run([listener])


def _listen(address: str) -> socket.socket:
    host, port = split_host_port(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise MemtradeError(
            f"cannot listen on {address}: {cause.partition(' (while')[0]}; "
            "choose another address with --listen"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """Each producer and each lease keeps a long poll open, and the usual soft limit is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
