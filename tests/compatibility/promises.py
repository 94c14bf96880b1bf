"""Each surface as the code has it now, and as its file in `snapshots/` promises it."""

import hashlib
import re
import tempfile
import typing
from contextlib import closing
from pathlib import Path

import typer.main
from alembic.script import ScriptDirectory
from pydantic import BaseModel

import memtrade
from memtrade_broker.app import create_app
from memtrade_broker.market import Market
from memtrade_broker.migrations import alembic_config
from memtrade_broker.settings import BrokerSettings
from memtrade_cli.main import build_app
from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.settings import Settings
from tests.compatibility.api_surface import describe_api
from tests.compatibility.sdk_surface import describe_sdk
from tests.compatibility.surface import Surface, parse

DIRECTORY = Path(__file__).parent / "snapshots"
REPOSITORY = Path(__file__).parents[2]


def describe_cli(app: typer.Typer) -> Surface:
    surface = Surface()

    def add(name, command):
        surface.add(name)
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        for position, it in enumerate(arguments, 1):
            traits = ["repeats"] * (it.nargs == -1)
            surface.add(name, f"argument {position}", traits=traits, is_required=it.required)
        for it in (it for it in command.params if it not in arguments):
            traits = ["switch" if it.is_flag else "takes a value"] + ["repeats"] * it.multiple
            for index, spelling in enumerate([*it.opts, *it.secondary_opts]):
                surface.add(name, spelling, traits=traits, is_required=it.required and not index)
        for word, subcommand in getattr(command, "commands", {}).items():
            add(f"{name} {word}", subcommand)

    add("memtrade", typer.main.get_command(app))
    return surface


def describe_settings(tables: dict[str, type[BaseModel]]) -> Surface:
    surface = Surface()
    for table, model in tables.items():
        for name, field in model.model_fields.items():
            surface.add(table, name, is_required=field.is_required())
            for part in typing.get_args(field.annotation):
                if isinstance(part, type) and issubclass(part, BaseModel):
                    surface |= describe_settings({f"[[{table.strip('[]')}.{name}]]": part})
    return surface


def describe_migrations(scripts: ScriptDirectory) -> Surface:
    surface = Surface()
    for script in scripts.walk_revisions():
        digest = hashlib.sha256(Path(script.path).read_text(encoding="utf-8").encode())
        surface.add(f"migration {script.revision}", traits=[f"sha256 {digest.hexdigest()}"])
    return surface


def _api():
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Market(BrokerSettings(database=f"{directory}/unused.db"))) as market,
    ):
        app = create_app(market)
        with closing(app.state.runner):
            return describe_api(app.openapi())


def _sdk():
    from memtrade.django import Cache

    surface = describe_sdk({name: getattr(memtrade, name) for name in memtrade.__all__})
    surface.add(f"{Cache.__module__}.{Cache.__name__}")  # Its methods are Django's to define.
    return surface


def _settings():
    tables = {"top level": Settings, "[broker]": BrokerSettings, "[producer]": ProducerSettings}
    surface = describe_settings(tables)
    # Each setting is a variable too. These are the ones that the code reads by name.
    packages = [marker.parent for marker in REPOSITORY.glob("*/memtrade*/py.typed")]
    for source in (source for package in packages for source in package.rglob("*.py")):
        for name in re.findall(r'"MEMTRADE_([A-Z_]+)"', source.read_text(encoding="utf-8")):
            if not any(name.lower() in model.model_fields for model in tables.values()):
                surface.add("other variables", f"MEMTRADE_{name}")
    return surface


SURFACES = {
    "openapi": _api,
    "sdk": _sdk,
    "cli": lambda: describe_cli(build_app([])),
    "settings": _settings,
    "migrations": lambda: describe_migrations(ScriptDirectory.from_config(alembic_config(None))),
}


def promised(name: str, directory: Path = DIRECTORY) -> Surface:
    return parse((directory / f"{name}.txt").read_text(encoding="utf-8"))
