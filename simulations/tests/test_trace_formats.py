"""Each tool's own format, and tables that could be mistaken for something that they are not."""

import numpy as np
import pytest

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB
from memtrade_sim.memory_trace import TraceOptions, read_memory_trace
from tests.support import fleet_exports as exports
from tests.support.fleet_exports import EXPORTS, SHARES, START, UNSIZED, lines


@pytest.fixture
def read(tmp_path):
    def read(text, name="export.txt", **options):
        (tmp_path / name).write_text(text)
        return read_memory_trace(tmp_path, TraceOptions(**options))

    return read


def found(trace):
    return {
        it.name: (it.capacity_bytes / GIB if it.is_sized else None, it.free_share.round(4).tolist())
        for it in trace.machines
    }


@pytest.mark.parametrize("name", EXPORTS)
def test_every_tool_gives_the_same_machine(read, name):
    trace = read(EXPORTS[name], name, capacity_bytes=32 * GIB if name in UNSIZED else None)
    assert list(found(trace).values()) == [(32, SHARES)]
    assert (trace.start_seconds, trace.dropped) == (START.timestamp(), {})


@pytest.mark.parametrize("name", sorted(UNSIZED))
def test_no_size_is_invented(read, name):
    with pytest.raises(InvalidInput, match="--capacity"):
        read(EXPORTS[name], name).require_sizes()


def test_sar_reports_of_several_hosts_may_be_joined(read):
    assert found(read(exports.sar() + exports.sar(host="web"))) == dict.fromkeys(
        ["db", "web"], (32, SHARES)
    )


def test_an_open_date_from_sar_is_said_and_another_file_settles_it(read):
    trace = read(exports.sar("12/03/25"))
    assert "12/03/25 is read with the month first" in trace.notes[0]
    trace = read(exports.sar("13/03/25"), "next.txt")
    assert (trace.start_seconds, trace.notes) == (START.timestamp() - 86_400, [])


@pytest.mark.parametrize(
    "text",
    [
        "".join(exports.sar(f"0{day}/03/25") for day in (1, 2, 3)),
        exports.sar("01/03/25") + exports.sar("03/03/25", host="web"),
        EXPORTS["perfmon.csv"].replace("03/14/", "01/03/", 1).replace("03/14/", "02/03/"),
        "time,mem %\n" + "".join(f"0{day}/03/2025 {at}:00,25\n" for day in (1, 2) for at in (0, 9)),
    ],
    ids=["sar", "two hosts", "perfmon", "table"],
)
def test_open_dates_that_could_change_a_figure_are_refused(read, text):
    with pytest.raises(InvalidInput, match="--dates"):
        read(text, capacity_bytes=32 * GIB)
    assert 1 < read(text, capacity_bytes=32 * GIB, day_first=True).days < 3


def test_a_machine_of_terabytes_is_not_read_in_bytes(read):
    trace = read("Mem: 2113412308 1 1056706154 0 1 1056706154\n")
    assert found(trace) == {"export": (pytest.approx(2015.5, abs=0.1), [0.5])}


def test_a_damaged_row_of_sar_costs_only_itself(read):
    trace = read(exports.sar().replace("  9  1.00", "  1.00", 1))
    assert (found(trace), trace.dropped) == ({"db": (32, SHARES[1:])}, {"that cannot be read": 1})


@pytest.mark.parametrize("memory", ["MEMORY(bytes)", "memory"])
def test_steady_use_beside_a_percentage_is_no_size(read, memory):
    text = f"NAME,{memory},MEMORY%\na,4096Mi,25%\nb,8192Mi,50%\na,8192Mi,50%\nb,8192Mi,50%\n"
    assert found(read(text)) == {"a": (None, [0.75, 0.5]), "b": (None, [0.5, 0.5])}


def test_sysstats_columns_keep_their_meaning_in_a_spreadsheet(read):
    rows = lines(lambda time, gib: f"{time:%F %T};{';'.join(exports.sar_cells(gib))}")
    text = f"Time;{';'.join(exports.SAR_NAMES).upper()}\n{rows.replace('.', ',')}"
    assert found(read(text)) == {"export": (32, SHARES)}


@pytest.mark.parametrize(
    "text",
    [
        "time,mem_used,unit\n0,48,GB\n",
        "time,mem_used,mem_total\n,%,GB\n0,50,96\n",
        "time,metric,value,unit\n0,mem_used,50,Percent\n0,mem_total,96,GB\n",
    ],
)
def test_units_may_have_a_row_or_a_column_of_their_own(read, text):
    assert found(read(text, capacity_bytes=96 * GIB)) == {"export": (96, [0.5])}


def test_a_unit_holds_for_all_of_netdatas_parts(read):
    text = "time,free,used,cache,buffers\n0,1024,4096,11008,256\n"
    assert found(read(text, unit="KiB")) == {"export": (1 / 64, [0.75])}


def test_kubectl_may_count_whole_cores(read):
    assert found(read("db 2 50% 8Gi 25%\n")) == {"db": (32, [0.75])}


def test_a_date_may_be_a_spreadsheets_day_beside_a_time(read):
    assert read("Date,Time,RAM %\n45729,11:55 PM,25\n").start_seconds == START.timestamp()


def test_a_resized_machine_keeps_its_shares(read):
    rows = [
        f"NAME CPU(cores) CPU% MEMORY(bytes) MEMORY%\ndb 1m 1% 8192Mi {it}%\n"
        for it in (50, 25, 25)
    ]
    assert found(read("".join(rows))) == {"db": (32, [0.5, 0.75, 0.75])}


def test_a_percentage_near_zero_gives_no_size(read):
    text = "db 1m 1% 512Mi 1%\n"
    assert found(read(text))["db"][0] is None
    assert found(read(text, capacity_bytes=32 * GIB))["db"][0] == 32


def test_pods_need_a_capacity(read):
    text = "NAMESPACE NAME CPU(cores) MEMORY(bytes)\nshop web-1 3m 256Mi\nshop web-2 3m 512Mi\n"
    assert found(read(text, capacity_bytes=GIB)) == {
        "shop/web-1": (1, [0.75]),
        "shop/web-2": (1, [0.5]),
    }


@pytest.mark.parametrize("before", ["{}: ", "==> {} <==\n", "{} | CHANGED | rc=0 >>\n"])
def test_free_from_several_hosts(read, before):
    text = "".join(
        f"{before.format(host)}Mem: 8192 1 1 0 1 {mib}\n"
        for host, mib in [("db", 4096), ("web", 2048)] * 2
    )
    trace = read(text, interval_seconds=60)
    assert found(trace) == {"db": (8, [0.5]), "web": (8, [0.25])}


def test_a_damaged_row_is_counted(read):
    trace = read(exports.vmstat().replace(" 30 60 ", " 3060 ", 1), capacity_bytes=32 * GIB)
    assert (found(trace), trace.dropped) == (
        {"export": (32, SHARES[1:])},
        {"that cannot be read": 1},
    )


def test_netdata_in_percent_has_no_size(read):
    text = "time,free,used,cached,buffers\n1741867200,50,25,20,5\n"
    assert found(read(text)) == {"export": (None, [0.75])}


def test_a_table_is_the_same_in_parts(read, monkeypatch):
    text = "host,mem %\n" + "".join(f"{it % 2:03},{it % 97}\n" for it in range(600))
    whole = found(read(text))
    monkeypatch.setattr("memtrade_broker.files.sources.BLOCK_CHARACTERS", 1000)
    assert found(read(text)) == whole
    assert np.allclose(whole["001"][1], [1 - it % 97 / 100 for it in range(1, 600, 2)])


def table(header, cells):
    return f"time,{header}\n" + lines(lambda time, _: f"{time:%F %T},{cells}")


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (table("cpu,disk", "12.5,3.5"), "usage.csv", "which of time, cpu, disk"),
        (table("CPU %,Disk %", "12.5,3.5"), "memory used.csv", "which of time"),
        (table("web-1,web-2", "12.5,3.5"), "cpu usage.csv", r"used=\*"),
        (table("web used,web free", "25,75"), "memory usage.csv", "which of time"),
        ("boot time,collected,mem %\n2025-01-01,2025-03-13 12:00,4\n", "a.csv", "--column time="),
        (table("free,used,cached", "1024,4096,11264"), "ram.csv", "--capacity"),
        (table("free,used,cached,buffers,cpu", "1024,4096,11008,256,1"), "ram.csv", "--capacity"),
        ("time,rack,free,used,cached,buffers\n0,a,1,1,1,1\n0,b,1,1,1,1\n", "a.csv", "by 'rack'"),
        (table("used_gb,total_gb", "1,2"), "storage.csv", "--column used="),
        (table("gpu_mem_used_pct", "12.5"), "a.csv", "--column used="),
        (table("heap memory used %,gpu memory used %", "1,2"), "a.csv", "--column used="),
        (table("mount,used_gb,total_gb", "/,1,2"), "a.csv", "--column used="),
        (table("host,usage_percent", "a,25"), "a.csv", "--column used="),
        (table("used_gb,total_gb", "1,2"), "disk.csv", "--column used="),
        (table("mem %", "0.25"), "a.csv", "--unit fraction"),
        (table("mem_used,mem_total_gb", "20000000,16"), "a.csv", "under 1%"),
        ("time,mem %\n1.74187E+09,25\n", "a.csv", "few digits"),
        (table("mem %,mem %", "1,2"), "a.csv", "two columns"),
        (table("rack,mem %", "a,1") + "2025-03-14 01:00,b,1\n", "a.csv", "told apart by 'rack'"),
        (table("host,pod,mem %", "a,x,1") + table("host,pod,mem %", "a,y,2"), "a.csv", "by 'pod'"),
        (
            table("host,used_gb,total_gb", "a,1,8") + table("host,used_gb,total_gb", "a,1,16"),
            "a.csv",
            "two sizes",
        ),
        (
            table("used_gb,total_gb", "1,8") + table("total_gb,used_gb", "8,1"),
            "a.csv",
            "second header",
        ),
        (table("used,total", "300,512"), "a.csv", "MiB or GiB"),
        (table("used_mb,total_mb", "16.384,65.536").replace(",", ";"), "a.csv", "--decimal"),
        (table("mem_available_gb", "3"), "a.csv", "--capacity"),
        ("Mem: 981 1 1 0 1 500\n", "a.txt", "MiB or GiB"),
        ("Mem: 8192 1 1 0 1 500\nMem: 4096 1 1 0 1 500\n" * 2, "a.txt", "several machines"),
        ("name: mem\ntags: host=a\ntime available\n1 2\n", "a.txt", "-format csv"),
        (exports.influx_table(0, "swap", "used", lambda _: 1), "a.csv", "only mem"),
        (exports.sar().replace("kbmemfree", "tps"), "a.txt", "with -r"),
        (EXPORTS["perfmon.csv"].replace("Available", "Cache"), "a.csv", "no counter"),
    ],
    ids=lambda it: it[:20],
)
def test_what_could_be_misread_is_refused_with_its_cause(read, text, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text, name)


def test_summaries_are_no_machines(read):
    text = table("web-1,Cluster average,p95,requests,Total", "25,1,1,1,1")
    assert found(read(text, "Memory usage.csv")) == {"web-1": (None, [0.75] * 3)}


@pytest.mark.parametrize("summary", ["avg usage", "Total used", "stddev", "avg_all", "Avg."])
def test_a_summary_does_not_stand_for_the_machines_beside_it(read, summary):
    trace = read(table(f"web,db,{summary}", "25,50,37"), "Memory usage.csv")
    assert found(trace) == {"db": (None, [0.5] * 3), "web": (None, [0.75] * 3)}


def test_a_legend_may_name_a_machine_and_a_measure(read):
    text = table("web-1 used,web-1 free,web-1 total", "4 GiB,1 GiB,16 GiB")
    assert found(read(text, "Memory usage.csv")) == {"web-1": (16, [0.75] * 3)}


def test_flags_settle_what_was_refused(read):
    text = (
        table("rack,frei,total_mb", "a,16.384,65.536").replace(",", ";") + "2025-03-14 00:10;b;0;\n"
    )
    trace = read(text, columns={"free": "FREI", "machine": "none"}, decimal=",", unit="MiB")
    assert found(trace) == {"export": (64, [0.25, 0.25, 0.25, 0])}
    with pytest.raises(InvalidInput, match="used=fri matches nothing"):
        read(table("mem %", "1"), columns={"used": "fri"})
