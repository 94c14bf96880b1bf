"""Tells the user which extra to install when a command needs more than the base install."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from memtrade_protocol.errors import MemtradeError


class MissingExtra(MemtradeError):
    pass


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that only work with `memtrade[extra]` installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package.startswith("memtrade"):
            raise  # Our own packages are in every install, so no extra would help.
        raise MissingExtra(
            f"this command needs {package or 'a package'} from the {extra} extra; "
            f'in a checkout of Memtrade, run: pip install ".[{extra}]"'
        ) from error


def require_market_extras() -> None:
    """A local market imports the broker only in a child, which would fail much later."""
    with needs_extra("all"):
        for package in ("alembic", "fastapi", "sqlalchemy", "uvicorn"):
            if find_spec(package) is None:
                raise ModuleNotFoundError(name=package)
