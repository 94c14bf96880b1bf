"""The test on public traces runs if MEMTRADE_TEST_DATA names a folder with them."""

import json
import os
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from memtrade_sim.cache import compare, exact_miss_ratios
from memtrade_sim.key_trace import open_key_trace
from tests.support.commands import Shell


@pytest.mark.parametrize("trace", [[0], [0, 0], [0, 1, 2], np.arange(3000) ** 2 % 997 % 60])
def test_the_exact_curve_is_that_of_a_real_lru_cache(trace):
    expected = []
    for size in range(max(trace) + 2):
        cached = lru_cache(size)(str)
        for key in trace:
            cached(key)
        expected.append(cached.cache_info().misses / len(trace))
    assert exact_miss_ratios(np.array(trace, np.int32)).tolist() == pytest.approx(expected)


def test_a_sample_is_close_and_its_seed_repeats_it():
    keys = list(map(str, (np.random.default_rng(0).random(200_000) ** 4 * 200_000).astype(int)))
    first, again, other = (compare(keys, 100, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.sample_rate < 0.3
    assert 0 < first.mean_error < 0.02


def test_the_command_reports_a_loop(tmp_path):
    trace, page = tmp_path / "keys.csv", tmp_path / "page.html"
    trace.write_text("time;Key\n" + "".join(f"{at};k{at % 10}\n" for at in range(101)))
    flags = ["--requests", "100", "--json", "--report", str(page)]
    found = json.loads(Shell().run("sim", "cache", str(trace), *flags))
    assert (found["requests"], found["keys"], found["truncated"]) == (100, 10, True)
    assert [it["estimated_miss_ratio"] for it in found["curve"]] == [1] * 9 + [0.1]
    assert found["mean_error"] == pytest.approx(0)
    assert page.read_text().count("<img") == 2


@pytest.mark.parametrize("name", ["cache/cache2k/web07.trace.xz", "access/arc/OLTP.lis.zst"])
def test_public_traces(name):
    with open_key_trace(Path(os.environ["MEMTRADE_TEST_DATA"], name)) as trace:
        assert compare(trace.keys, 1024, seed=0).mean_error <= 0.02


test_public_traces.__test__ = "MEMTRADE_TEST_DATA" in os.environ
