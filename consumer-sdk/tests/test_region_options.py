import os

import pytest

import memtrade
from memtrade import _spill
from memtrade._paging import store_options


@pytest.fixture(autouse=True)
def _no_fabrics(monkeypatch):
    monkeypatch.setenv("MEMTRADE_FABRICS", "none")


def test_options_become_bytes_seconds_and_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = store_options(
        "1GiB", durability="disk:copy", pool="2MiB", spill="none", patience="2m", duration="1h"
    )
    assert options == {
        "size_bytes": 2**30,
        "durability": f"disk:{tmp_path}/copy",
        "pool_bytes": 2**21,
        "remote_bytes": None,
        "spill": None,
        "compress": True,
        "prefetch": True,
        "timeout_seconds": 2,
        "patience_seconds": 120,
        "request": {"duration_seconds": 3600, "fabrics": []},
    }


def test_the_store_is_left_to_choose_slabs_and_duration():
    request = store_options("1GiB", spill="none", queue="5s")["request"]
    assert request == {"queue_seconds": 5, "fabrics": []}
    with pytest.raises(TypeError, match="unknown option 'spread'"):
        store_options("1GiB", spread=2)


def test_an_automatic_spill_follows_the_environment_and_is_never_in_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMTRADE_SPILL", str(tmp_path))
    assert store_options("1GiB")["spill"] == str(tmp_path)
    monkeypatch.delenv("MEMTRADE_SPILL")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/shm")
    monkeypatch.setattr(_spill.os, "access", lambda path, _: os.fspath(path) == "/dev/shm")
    with pytest.raises(memtrade.InvalidInput, match="MEMTRADE_SPILL"):
        store_options("1GiB")
