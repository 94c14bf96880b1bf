import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.commands import eventually


@pytest.fixture(scope="module")
def serve():
    """Starts a server on loopback until the module ends. `{}` in an argument is the port."""
    with ExitStack() as stack:

        def serve(*command):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            arguments = [str(it).replace("{}", str(port)) for it in command]
            server = stack.enter_context(subprocess.Popen(arguments))
            stack.callback(server.terminate)

            def is_listening():
                assert server.poll() is None, f"{command[0]} has ended"
                with socket.socket() as client:
                    return client.connect_ex(("127.0.0.1", port)) == 0

            eventually(is_listening)
            return f"127.0.0.1:{port}"

        yield serve
