"""Runs the manual's Python, and its harmless commands, on a market like that of `memtrade up`."""

import os
import re
import subprocess
import sys

import pytest

from memtrade_cli.main import build_app
from memtrade_protocol.units import GIB
from tests.manual import command_lines, pages
from tests.support.commands import DEADLINE_SECONDS
from tests.support.consumer import connect

EXAMPLES = [block for block in pages.blocks("python") if block.mark != "fragment"]
PROMISED_OUTPUT = re.compile(r"^\s*print\(.*\)  # (.*)$", re.MULTILINE)
# The examples keep the default deadline, so on a stalled machine a read may rightly miss.
ATTEMPTS = 3
HARMLESS = re.compile(r"(price|quote|lease|account|broker audit)\b")
FOR_THE_OPERATOR = re.compile(r"broker|account (?!ledger$|events|statement|warnings)")


@pytest.fixture(scope="module")
def market(start_module_market):
    return start_module_market(producers=3, lend_bytes=GIB, mapped=True)


@pytest.fixture(autouse=True)
def users_shell(market, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEMTRADE_URL", market.url)
    monkeypatch.setenv("MEMTRADE_TOKEN", market.consumer_token)
    monkeypatch.setenv("MEMTRADE_SPILL", str(tmp_path))
    yield
    with connect(market) as client:
        for lease in client.leases("active"):
            memtrade("lease", "release", lease.id)


def memtrade(*arguments):
    """In this process, since an interpreter for each of these commands would take too long."""
    arguments = list(arguments)
    assert not build_app(arguments)(arguments, standalone_mode=False), arguments


def program_of(block):
    if block.mark != "continued":
        return block.text
    previous = EXAMPLES[EXAMPLES.index(block) - 1]
    assert previous.page == block.page
    return f"{program_of(previous)}{block.remark or ''}\n{block.text}"


@pytest.mark.parametrize("block", EXAMPLES, ids=str)
def test_python_runs_and_prints_what_it_says(block, tmp_path):
    rows = "".join(f"2025-03-13 12:{minute:02},web-1,21.4,64\n" for minute in range(0, 60, 5))
    (tmp_path / "fleet.csv").write_text(f"time,host,mem_used_gb,mem_total_gb\n{rows}")
    (tmp_path / "example.py").write_text(program_of(block))
    shell = "".join(each.text for each in pages.blocks("sh", pages=[block.page]))
    variables = {
        "CACHE_SECRET": "s" * 32,
        "MEMTRADE_FABRICS": "host" if "memtrade up --mapped" in shell else "none",
    }
    promised = set(PROMISED_OUTPUT.findall(block.text))
    for _ in range(ATTEMPTS):
        result = subprocess.run(
            [sys.executable, "example.py"],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )
        assert result.returncode == 0, result.stderr
        if promised <= set(result.stdout.splitlines()):
            return
    pytest.fail(f"it printed {result.stdout!r}, and the page says {promised}")


def harmless_commands(page):
    return [
        arguments
        for block in pages.blocks("sh", pages=[page])
        for arguments in command_lines.commands_in(block.text, optional_parts=False)
        if HARMLESS.match(" ".join(arguments))
    ]


@pytest.mark.parametrize(
    "page", [page for page in pages.PAGES if harmless_commands(page)], ids=lambda page: page.name
)
def test_harmless_commands_succeed_in_order(page, market, monkeypatch, capsys):
    commands = harmless_commands(page)
    # Pages share the market, so each has accounts of its own.
    accounts = ("search", "search-team", "fleet", "batch-fleet")
    meanings = {name: f"{name}-of-{page.stem}" for name in accounts}
    for name in accounts:
        if any(name in each for each in commands) and ["account", "create", name] not in commands:
            commands[:0] = [
                ["account", "create", name],
                ["account", "token", name, "--role", "consumer"],
            ]
    for arguments in commands:
        is_operators = FOR_THE_OPERATOR.match(" ".join(arguments))
        token = market.operator_token if is_operators else market.consumer_token
        monkeypatch.setenv("MEMTRADE_TOKEN", token)
        memtrade(*(meanings.get(word, word) for word in arguments))
        printed = "".join(capsys.readouterr())
        if arguments[:2] == ["lease", "create"]:
            meanings["LEASE"] = re.search(r"lease_\w+", printed)[0]
        if arguments[:2] == ["account", "token"]:
            meanings["TOKEN_ID"] = meanings["tok_..."] = re.search(r"tok_\w+", printed)[0]
