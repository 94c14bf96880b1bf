"""Programs written against a release keep working, and the checks of that can fail."""

import dataclasses
import shutil
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack

import pytest
import typer
from alembic.script import ScriptDirectory
from fastapi import FastAPI
from pydantic import create_model

from memtrade_broker import migrations
from tests.compatibility import promises
from tests.compatibility.api_surface import describe_api
from tests.compatibility.promises import describe_cli, describe_migrations, describe_settings
from tests.compatibility.refresh import refresh
from tests.compatibility.sdk_surface import describe_sdk
from tests.compatibility.surface import breaks, parse, render


@pytest.mark.parametrize("name", promises.SURFACES)
def test_nothing_that_was_promised_is_broken(name):
    promised, present = promises.promised(name), promises.SURFACES[name]()
    assert promised
    assert parse(render(present)) == present
    assert breaks(promised, present) == [], "docs/compatibility.md says how to make this change"


def api(request=None, reply=None, path="/leases"):
    wish = create_model("Wish", **request or {"kind": (Literal["slabs", "redis"], "slabs")})
    lease = create_model("Lease", **reply or {"id": str})
    app = FastAPI(generate_unique_id_function=lambda route: route.name)

    @app.post(path)
    def create(body: wish) -> lease: ...

    return describe_api(app.openapi())


def sdk(options=None, stats=None, get=lambda self, key, default=None: None, fault="status"):
    options = TypedDict("Options", options or {"zone": NotRequired[str]})
    stats = dataclasses.make_dataclass("Stats", [(name, int) for name in stats or ["hits"]])

    def cache(self, **given: Unpack[options]) -> stats: ...

    class Refused(Exception):
        def __init__(self, message):
            setattr(self, fault, 0)

    client = type("Client", (), {"cache": cache, "get": get, "__module__": __name__})
    return describe_sdk({"Client": client, "Refused": Refused})


def cli(command="up", flags=("--port", "-p"), kind=int, default=0):
    app = typer.Typer(add_completion=False)
    app.callback()(lambda: None)

    @app.command(command)
    def run(port: Annotated[kind, typer.Option(*flags)] = default): ...

    return describe_cli(app)


def settings(**fields):
    return describe_settings({"[broker]": create_model("Table", **fields or {"risk": (float, 0)})})


KIND = {"kind": (Literal["slabs", "redis"], "slabs")}
ZONE = {"zone": NotRequired[str]}
CHANGES = [
    (api, {"path": "/loans"}, "POST /leases is gone"),
    (api, {"request": {"zone": (str, "")}}, "request Wish > kind is gone"),
    (api, {"request": KIND | {"zone": str}}, "request Wish > zone is newly required"),
    (api, {"request": {"kind": Literal["slabs", "redis"]}}, "kind is newly required"),
    (api, {"request": {"kind": (Literal["slabs"], "slabs")}}, "kind has lost: 'redis'"),
    (api, {"reply": {"name": str}}, "reply Lease > id is gone"),
    (api, {"reply": {"id": str | None}}, "id has lost: string"),
    (api, {"request": KIND | {"zone": (str, "")}, "reply": {"id": str, "name": str}}, None),
    (sdk, {"options": {"area": NotRequired[str]}}, "Client > cache > zone is gone"),
    (sdk, {"options": ZONE | {"size": int}}, "size is newly required"),
    (sdk, {"stats": ["misses"]}, "Stats > hits is gone"),
    (sdk, {"fault": "code"}, "Refused > status is gone"),
    (sdk, {"get": None}, "Client > get is gone"),
    (sdk, {"get": lambda self, key, default: None}, "default is newly required"),
    (sdk, {"get": lambda self, key, ttl=0, default=None: None}, "has lost: position 2"),
    (sdk, {"get": lambda self, key, /, default=None: None}, "key has lost: by name"),
    (sdk, {"get": lambda self, key="", default=None, ttl=0: None}, None),
    (sdk, {"options": ZONE | {"size": NotRequired[int]}, "stats": ["hits", "misses"]}, None),
    (cli, {"command": "start"}, "memtrade up is gone"),
    (cli, {"flags": ["--port"]}, "memtrade up > -p is gone"),
    (cli, {"default": ...}, "--port is newly required"),
    (cli, {"kind": bool, "default": False}, "has lost: takes a value"),
    (cli, {"flags": ["--port", "-p", "--listen"]}, None),
    (settings, {"chance": (float, 0)}, "[broker] > risk is gone"),
    (settings, {"risk": (float, 0), "zone": str}, "zone is newly required"),
    (settings, {"risk": (float, 0), "zone": (str, "")}, None),
]


@pytest.mark.parametrize(("describe", "change", "complaint"), CHANGES)
def test_a_break_is_named_and_an_addition_passes(describe, change, complaint):
    before, after = parse(render(describe())), describe(**change)
    assert before != after
    found = breaks(before, after)
    assert any(complaint in fault for fault in found) if complaint else found == []


def test_an_edit_to_the_first_migration_is_caught(tmp_path):
    shutil.copytree(Path(migrations.__file__).parent / "versions", tmp_path / "versions")
    [first] = tmp_path.glob("versions/*_first_tables.py")
    first.write_text(first.read_text().replace("nullable=False", "nullable=True", 1))
    [fault] = breaks(
        promises.promised("migrations"), describe_migrations(ScriptDirectory(tmp_path))
    )
    assert fault.startswith("migration 0001 has lost")


def test_refreshing_records_an_addition_and_nothing_beside_a_removal(tmp_path):
    assert refresh({"cli": cli(), "settings": settings()}, tmp_path) == []
    grown = cli(flags=["--port", "-p", "--listen"])
    faults = refresh({"cli": grown, "settings": settings(chance=(float, 0))}, tmp_path)
    assert faults == ["settings: [broker] > risk is gone"]
    assert promises.promised("cli", tmp_path) == cli()
    assert promises.promised("settings", tmp_path) == settings()
    assert refresh({"cli": grown, "settings": settings()}, tmp_path) == []
    assert promises.promised("cli", tmp_path) == grown
