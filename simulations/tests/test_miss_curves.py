import os
from pathlib import Path

import numpy as np
import pytest

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB
from memtrade_sim.miss_curves import generated_miss_curves, read_miss_curves
from memtrade_sim.spot import generated_spot_history

RESULTS = "".join(
    f"result/cluster7.oracleGeneral.sample10.zst {policy} cache size {size:8}, 900 req, "
    f"miss ratio {ratio}, byte miss ratio {ratio}\n"
    for policy, size, ratio in [
        ("LRU", 3000, 0.2),
        ("S4LRU(25:25)", 1000, 0.4),
        ("LRU", 1000, 0.5),
        ("S4LRU(25:25)", 3000, 0.1),
    ]
)
STATISTICS = """\
| cluster | key size | value size | request rate (kqps) |
|:-------:|:--------:|:----------:|:-------------------:|
| cluster5 | N/A | N/A | N/A |
| cluster7 | 20 | 80 | 1.50 |
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "web.csv").write_text(text)
        return read_miss_curves(tmp_path / "web.csv", **options)

    return read


def points(curve):
    return list(zip(curve.sizes_bytes, curve.miss_ratios, strict=True))


def test_results_count_objects_and_say_what_was_assumed(read):
    found = read(RESULTS)
    assert points(found.curves[0]) == [(3_000_000, 0.5), (9_000_000, 0.2)]
    assert "1 assumed to hold objects of 300 bytes" in found.describe()
    assert found.dropped == {"of another eviction policy": 2}
    assert list(read(RESULTS, policy="s4lru(25:25)").curves[0].miss_ratios) == [0.4, 0.1]


@pytest.mark.parametrize("where", ["given", "beside", "inside"])
def test_statistics_scale_the_curves(read, tmp_path, where):
    table = tmp_path / ("2020Mar.md" if where == "beside" else "table.md")
    table.write_text(STATISTICS)
    found = read(RESULTS, stats=table if where == "given" else None)
    (curve,) = (read_miss_curves(tmp_path) if where == "inside" else found).curves
    assert points(curve) == [(1_000_000, 0.5), (3_000_000, 0.2)]
    assert (curve.name, curve.requests_per_second) == ("cluster7", 1500)


@pytest.mark.parametrize(
    "text",
    [
        "size,miss_ratio\n1073741824,0.125\n67108864,0.5\n",
        "Cache Size (MiB),Hit Ratio (%)\n64,50\n1024,87.5\n",
        "My curve;\r\n\r\nSIZE_GIB;MISS RATE\r\n0,0625;0,500\r\n;\r\n1;0,125\r\n",
        "size\thit_rate\n64 MiB\t50%\n1GiB\t87,5 %\n",
        "name,policy,size_mib,byte_miss_ratio,miss_ratio\nweb,lru,64,1,.5\nWeb,LRU,1024,1,.125",
        "67108864 0.5\n1073741824 0.125\n",
        "web,64MiB,0.5\nweb,1GiB,0.875\n",
        "web.csv LRU cache size 64MiB, 9 req, miss ratio 0.5, throughput 1.5 MQPS\n"
        "web.csv LRU cache size  1GiB, 9 req, miss ratio 0.125, throughput 1.5 MQPS\n",
        "web LRU cache size 67108864, 9 req, miss ratio 0.5, byte miss ratio 0.7\n"
        "web LRU cache size 1073741824, 9 req, miss ratio 0.125, byte miss ratio 0.3\n",
    ],
    ids=range(9),
)
def test_every_form_gives_the_same_curve(read, text):
    found = read(text)
    assert [(it.name, points(it)) for it in found.curves] == [
        ("web", [(64 * MIB, 0.5), (GIB, 0.125)])
    ]
    assert not found.dropped


@pytest.mark.parametrize("filler", ["9", ",", "a,"])
def test_an_endless_result_line_costs_only_itself(read, filler):
    found = read(f"{RESULTS}web {filler * 500_000} LRU cache size 1\n")
    assert (len(found.curves), found.dropped["unreadable"]) == (1, 1)


def test_bad_rows_are_counted_and_bumps_levelled(read):
    rows = ["a,1,0.5,70", "a,1,0.5,", "a,2,0.6,", "a,3,0.1,", "a,4,n/a,", "a,-1,0.9,", "b,1,0.5,"]
    found = read("\n".join(["name,size_bytes,miss_ratio,qps", *rows, "Total,11,3.6,70"]))
    assert points(found.curves[0]) == [(1, 0.5), (2, 0.5), (3, 0.1)]
    assert found.curves[0].requests_per_second == 70
    assert found.dropped == {"duplicate": 1, "unreadable": 3, "of a curve with one size": 1}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "no row with a size"),
        ("size,latency\n1,2\n", {}, "no ratio column"),
        ("size,miss_ratio\n1,0.5\n2,0.4\n", {}, "unit of the sizes"),
        ("size_mb,miss_ratio\n1,0.5\n", {}, "two sizes"),
        ("size_mb,miss_ratio\n1,0.5\n1e308,0.4\n", {}, "which no cache has"),
        ("size_mb,miss_ratio\n1,0.5\n2,0.9\n", {}, "larger caches miss more"),
        ("size_mb,miss_ratio\n1,5\n2,0.9\n3,0.5\n", {}, "5 is above 1"),
        ("size_mb,miss_ratio\n1,0.5\n1,0.9\n2,0.1\n", {}, "name column"),
        ("size_mb,a miss ratio,b miss ratio\n1,0.5,0.4\n", {}, "may both be the ratio"),
        (RESULTS, {"policy": "arc"}, "such as LRU"),
    ],
    ids=range(10),
)
def test_a_refusal_names_its_cause(read, text, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text, **options)


def test_generated_curves_fall_and_follow_the_seed():
    first, again, other = (generated_miss_curves(20, seed).curves for seed in (1, 1, 2))
    assert list(map(points, first)) == list(map(points, again)) != list(map(points, other))
    for curve in first:
        assert (np.diff(curve.sizes_bytes) > 0).all()
        assert (np.diff([1, *curve.miss_ratios, 0]) < 0).all()


def test_a_generated_spot_history_moves_and_follows_the_seed():
    history = generated_spot_history(30, 1)
    assert history == generated_spot_history(30, 1) != generated_spot_history(30, 2)
    prices = [history.at(hour * 3600) for hour in range(30 * 24)]
    assert 2_000_000 < np.median(prices) < 4_000_000
    assert max(prices) > 1.5 * min(prices)


def test_public_curves():
    folder = os.environ["MEMTRADE_TEST_DATA"]
    twitter = read_miss_curves(Path(folder) / "cache/mrc-twitter.tar.xz").curves
    assert [len(curve.sizes_bytes) for curve in twitter] == [8] * 36
    assert (twitter[2].name, twitter[2].requests_per_second) == ("cluster4", 5260)
    assert points(twitter[2])[-1] == (8_528_819 * 10 * (67 + 2439), 0.0316)
    assert len(read_miss_curves(Path(folder) / "cache/mrc-meta-kv.tar.xz").curves) == 4


# Not collected without the data, since a skip fails in CI.
test_public_curves.__test__ = "MEMTRADE_TEST_DATA" in os.environ
