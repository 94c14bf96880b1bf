"""The swap server as its commands see it: its flags, how to start it, and how to ask about it."""

import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from memtrade_cli import lease_options
from memtrade_cli.output import CONNECTION_PANEL
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput, MemtradeError
from memtrade_protocol.executables import find_executable
from memtrade_protocol.logs import LogFormat

EXECUTABLE = "memtrade-swapd"
STATUS_SUFFIX = ".status"
MAX_SOCKET_PATH_BYTES = 107 - len(STATUS_SUFFIX)
MAX_STATUS_BYTES = 16 << 20
# The store gives its figures between requests, and one of those may be waiting for a producer.
STATUS_TIMEOUT_SECONDS = 90.0
LOG_TAIL_BYTES = 4096


class ServerFailed(MemtradeError):
    pass


class NotServing(MemtradeError):
    """No server listens there, as opposed to one that is slow to answer."""


def _option(metavar: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text)


DurabilityOption = Annotated[
    str | None,
    _option(
        "D",
        "ec:K+R, replicas:N or disk:PATH. Default: the cheapest that outlives a producer.",
        "--durability",
    ),
]
PoolOption = Annotated[
    str, _option("SIZE", "Keep this much of the newest pages here, compressed.", "--pool")
]
RemoteOption = Annotated[
    str | None,
    _option("SIZE", "Lease room for only this much; older pages go to the spill file.", "--remote"),
]
SpillOption = Annotated[
    str,
    _option(
        "PATH",
        "Where pages go if the lease cannot hold them: a directory, a new file, auto, or none.",
        "--spill",
    ),
]
CompressOption = Annotated[
    bool, typer.Option("--compress/--no-compress", help="Compress pages before encrypting them.")
]
PrefetchOption = Annotated[
    bool, typer.Option("--prefetch/--no-prefetch", help="Read ahead along the trend of reads.")
]
DurationOption = Annotated[
    str | None,
    _option("DURATION", "The term. Default: long enough to move every page to disk.", "--duration"),
]
TimeoutOption = Annotated[
    str | None,
    _option("DURATION", "A producer that is silent this long is down. Default: 2s.", "--timeout"),
]
PatienceOption = Annotated[
    str | None,
    _option("DURATION", "How long I/O waits for producers to return. Default: 60s.", "--patience"),
]
NameOption = Annotated[str, typer.Option("--name", help="A label for lists and bills.")]
QueueOption = Annotated[
    str | None, _option("DURATION", "How long to wait for supply at the start.", "--queue")
]
LogFormatOption = Annotated[
    LogFormat | None, typer.Option("--log-format", help="Default: MEMTRADE_LOG_FORMAT, then text.")
]
AllowHttpOption = Annotated[
    bool,
    typer.Option(
        "--allow-http",
        help="Send the token over plain HTTP to another machine.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
CaFileOption = Annotated[
    Path | None,
    typer.Option(
        "--ca-file",
        metavar="FILE",
        help="The authorities to trust for the broker, in place of the system's.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]


def store_settings(
    size: str, config: Path | None, *, weight: list[str] | None = None, **flags: Any
) -> dict[str, Any]:
    """The page store's options. `flags` are those of `memtrade._paging.store_options`."""
    from memtrade._paging import store_options

    lease_options.parse_slabs(size)  # It catches a forgotten unit.
    weights = lease_options.parse_weights(weight) if weight else None
    return store_options(size, config, weights=weights, **flags)


def server_settings(
    broker: BrokerClient,
    store: dict[str, Any],
    socket_path: Path,
    *,
    as_swap: bool = False,
    device: bool = False,
    prints_json: bool = True,
) -> dict[str, Any]:
    """The JSON of the server's `Config`."""
    return {
        "url": broker.url,
        "token": broker.token,
        "allow_http": broker.allow_http,
        "ca_file": broker.ca_file and str(broker.ca_file.absolute()),
        "store": store,
        "socket": _checked_socket_path(socket_path),
        "as_swap": as_swap,
        "device": device,
        "stops_on_hangup": signal.getsignal(signal.SIGHUP) != signal.SIG_IGN,
        "prints_json": prints_json,
    }


def become_server(settings: dict[str, Any], log_format: LogFormat) -> NoReturn:
    executable = find_executable(EXECUTABLE)
    with _as_file(settings) as descriptor:
        os.dup2(descriptor, 0)
        os.execve(executable, [executable], _environment(log_format))


def start_server(
    settings: dict[str, Any], log_path: Path
) -> tuple[subprocess.Popen[bytes], dict[str, Any]]:
    """Start a server that outlives this process, and wait until it is ready.

    Returns it with its `pid`, `device`, `socket`, `url`, `lease_id`, `durability` and `size_bytes`.
    SIGTERM stops it, but only once its device is neither swap nor mounted.
    """
    with _as_file(settings | {"prints_json": True}) as descriptor, log_path.open("ab") as log:
        log_start = log.tell()
        process = subprocess.Popen(
            [find_executable(EXECUTABLE)],
            stdin=descriptor,
            stdout=subprocess.PIPE,
            stderr=log,
            env=_environment("text"),
            cwd="/",
            start_new_session=True,
        )
    assert process.stdout
    try:
        with process.stdout:
            line = process.stdout.readline()  # Each step of its start has a deadline.
    except BaseException:
        process.terminate()
        raise
    if not line:
        status = process.wait()
        cause = _last_error(log_path, log_start)
        # The log goes when the attempt is undone, so there is no pointing to it.
        remedy = "see dmesg, or `memtrade swap serve --as-swap` for its log"
        raise ServerFailed(cause or f"the swap server ended with status {status}; {remedy}")
    return process, json.loads(line)


def server_status(
    socket_path: Path, timeout_seconds: float = STATUS_TIMEOUT_SECONDS
) -> dict[str, Any]:
    """The store's figures, and `pid`, `device`, `socket`, `clients` and `io_allocations`."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_seconds)
        try:
            connection.connect(_checked_socket_path(socket_path) + STATUS_SUFFIX)
            with connection.makefile("rb") as lines:
                line = lines.readline(MAX_STATUS_BYTES)
        except (FileNotFoundError, ConnectionError):
            line = b""
        except PermissionError:
            raise ServerFailed(f"the server at {socket_path} is another user's; try sudo") from None
        except (TimeoutError, BlockingIOError):
            raise ServerFailed(
                f"the server at {socket_path} did not answer; it may be waiting for producers"
            ) from None
    if not line:
        raise NotServing(f"no swap server is running at {socket_path}")
    try:
        status: dict[str, Any] = json.loads(line)
    except ValueError:
        raise ServerFailed(f"what listens at {socket_path} is not a swap server") from None
    return status


def _checked_socket_path(path: Path) -> str:
    absolute = str(path.absolute())
    if not absolute.isprintable() or len(absolute.encode()) > MAX_SOCKET_PATH_BYTES:
        raise InvalidInput(
            f"a socket's path is at most {MAX_SOCKET_PATH_BYTES} bytes of printable text, "
            f"and {absolute!r} is not; choose another"
        )
    return absolute


@contextmanager
def _as_file(settings: dict[str, Any]) -> Iterator[int]:
    """The settings go on standard input, and so the token stays out of `ps`."""
    descriptor = os.memfd_create("settings")
    try:
        os.pwrite(descriptor, json.dumps(settings).encode(), 0)
        yield descriptor
    finally:
        os.close(descriptor)


def _environment(log_format: LogFormat) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name != "MEMTRADE_TOKEN"}
    return kept | {"MEMTRADE_LOG_FORMAT": log_format}


def _last_error(log_path: Path, start: int) -> str | None:
    with log_path.open("rb") as log:
        log.seek(max(start, log_path.stat().st_size - LOG_TAIL_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return errors[-1] if errors else None
