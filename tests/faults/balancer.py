"""A TCP load balancer. It checks no health, so clients also meet brokers that hang."""

import itertools
import socket
import threading
from contextlib import suppress

CONNECT_SECONDS = 1


class Balancer:
    def __init__(self, address, backends):
        self._host = address[0]
        self._backends = backends
        self._listener = socket.create_server(address)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            for turn in itertools.cycle(range(len(self._backends))):
                client, _ = self._listener.accept()
                backends = self._backends[turn:] + self._backends[:turn]
                threading.Thread(target=self._serve, args=(client, backends), daemon=True).start()

    def _serve(self, client, backends):
        with client:
            for backend in backends:
                try:
                    broker = socket.create_connection(backend, CONNECT_SECONDS, (self._host, 0))
                except OSError:
                    continue
                with broker:
                    broker.settimeout(None)
                    replies = threading.Thread(target=_copy, args=(broker, client), daemon=True)
                    replies.start()
                    _copy(client, broker)
                    replies.join()
                return


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
