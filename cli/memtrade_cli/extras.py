"""Tells the user which extra to install when a command needs more than the base install."""

from importlib.util import find_spec

from memtrade_protocol.errors import MemtradeError

_BROKER = (
    "alembic",
    "charset_normalizer",
    "fastapi",
    "sqlalchemy",
    "statsmodels",
    "uvicorn",
    "xopen",
)
# What shows that each extra is there. Some are imported only by a child, which would fail late.
PACKAGES = {"broker": _BROKER, "all": _BROKER, "sim": (*_BROKER, "matplotlib")}


def require_extra(extra: str) -> None:
    for package in PACKAGES[extra]:
        if find_spec(package) is None:
            raise MemtradeError(
                f"this command needs {package} from the {extra} extra; "
                f'in a checkout of Memtrade, run: pip install ".[{extra}]"'
            )
