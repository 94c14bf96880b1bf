"""A throw-away PostgreSQL server on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psycopg

from tests.support.ports import reserved_port

FETCHED_SERVERS = Path(__file__).parents[2] / ".tools/bin"
START_SECONDS = 60


def find_programs() -> Path | None:
    """The directory that holds `initdb` and `postgres`, or None."""
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: path.parent.name.zfill(4)
    )
    for directory in [*os.get_exec_path(), *reversed(debian), FETCHED_SERVERS]:
        if initdb := shutil.which("initdb", path=str(directory)):
            programs = Path(initdb).resolve().parent
            if (programs / "postgres").exists():
                return programs
    return None


class Postgres:
    def __init__(
        self, programs: Path, directory: Path, port: int, fsync: bool, host: str = "127.0.0.1"
    ) -> None:
        self._host = host
        self._fsync = "on" if fsync else "off"
        self._programs = programs
        self._directory = directory
        self._password = secrets.token_hex(16)
        self._process: subprocess.Popen[bytes] | None = None
        self._as_user: dict[str, Any] = {"cwd": directory}
        self._port = port
        self.url = self._url_of("postgres")

    def create_database(self, template: str = "template1") -> str:
        """The URL of a new database."""
        name = f"market_{secrets.token_hex(6)}"
        with closing(psycopg.connect(self.url, autocommit=True)) as connection:
            connection.execute(f'CREATE DATABASE {name} TEMPLATE "{template}"')
        return self._url_of(name)

    @contextmanager
    def temporary_database(self, template: str = "template1") -> Iterator[str]:
        """Files that are deleted before they reach the disk cost far less to delete."""
        url = self.create_database(template)
        yield url
        with closing(psycopg.connect(self.url, autocommit=True)) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def initialise(self) -> None:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (self._directory / "password").write_text(self._password)
        (self._directory / "password").chmod(0o644)
        options = "-D data -U memtrade -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        done = subprocess.run(
            [self._programs / "initdb", *options.split()],
            capture_output=True,
            text=True,
            timeout=START_SECONDS,
            **self._as_user,
        )
        if done.returncode:
            raise RuntimeError(f"initdb failed: {done.stderr}")

    def start(self) -> None:
        options = f"-D data -h {self._host} -p {self._port} -c unix_socket_directories="
        options += f" -c fsync={self._fsync}"
        log = self._directory / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *options.split()],
                stdout=output,
                stderr=output,
                **self._as_user,
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url, connect_timeout=5).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
            else:
                return
        raise RuntimeError(f"PostgreSQL did not start: {log.read_text()}")

    def stop(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGINT)  # Its fast shutdown, which drops clients.
            self._process.wait(START_SECONDS)

    def _url_of(self, name: str) -> str:
        return f"postgresql://memtrade:{self._password}@{self._host}:{self._port}/{name}"


@contextmanager
def postgres_server(*, fsync: bool = False) -> Iterator[Postgres]:
    """Yields a running `Postgres`, or skips the test if none is installed."""
    programs = find_programs()
    if programs is None:
        import pytest

        pytest.skip("PostgreSQL is not installed")
    with (
        tempfile.TemporaryDirectory(prefix="memtrade-postgres-") as directory,
        reserved_port() as port,
    ):
        server = Postgres(programs, Path(directory), port, fsync)
        try:
            server.initialise()
            server.start()
            yield server
        finally:
            server.stop()
