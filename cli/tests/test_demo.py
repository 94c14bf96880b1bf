"""The demo, and that each of its checks can fail."""

import lzma
import random
import struct

import pytest

from memtrade_cli.demo.workload import CheckedReader, DemoFailed, value_for
from tests.support.commands import Shell


def test_a_trace_is_replayed_whole_and_the_story_holds(tmp_path):
    keys = random.Random(1).choices(range(3000), k=10_000)
    trace = tmp_path / "keys.trace.xz"
    trace.write_bytes(lzma.compress(struct.pack(f">{len(keys)}I", *keys)))
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    report = Shell(TMPDIR=str(scratch)).json("demo", "--trace", trace, "--time-limit", "90s")

    workload, recovery, bill = report["workload"], report["recovery"], report["bill"]
    assert (workload["complete"], workload["requests"]) == (True, len(keys))
    assert workload["misses"] == len(set(keys))
    assert sum(holding["plaintext_matches"] for holding in report["holdings"]) == 0
    assert sum(holding["scanned_bytes"] for holding in report["holdings"]) == 256 << 20
    assert recovery["resident_before_bytes"] > recovery["resident_after_bytes"] == 0
    assert recovery["placement_slabs"][recovery["producer"]] == 0
    assert sum(recovery["placement_slabs"].values()) == 4
    assert recovery["entries_kept"] == len(set(keys))
    assert min(bill["earned_nanousd"].values()) > 0
    assert (
        bill["spent_nanousd"] == sum(bill["earned_nanousd"].values()) + bill["commission_nanousd"]
    )
    assert not list(scratch.iterdir())


def test_without_encryption_the_plaintext_is_found_and_a_cut_workload_says_so():
    story = Shell().run("demo", "--protection", "none", "--time-limit", "10ms")
    assert "Replayed only the first" in story
    assert "Not encrypted" in story
    assert "occurs 0 times" not in story
    assert "sum to zero" in story


class PlainCache(dict):
    set = dict.__setitem__


@pytest.mark.parametrize(
    "wrong",
    [value_for("a", 1), value_for("b", 2), value_for("a", 2)[:-1], b""],
    ids=["stale", "swapped", "cut", "empty"],
)
def test_a_wrong_value_fails_the_demo(wrong):
    cache = PlainCache()
    reader = CheckedReader(cache)
    for _ in range(10):
        reader.request("a")
    assert cache["a"] == value_for("a", 2)
    cache["a"] = wrong
    with pytest.raises(DemoFailed, match="wrong value for 'a'"):
        reader.request("a")


def test_a_value_that_was_never_written_fails_the_demo():
    with pytest.raises(DemoFailed):
        CheckedReader(PlainCache(a=value_for("a", 1))).request("a")
