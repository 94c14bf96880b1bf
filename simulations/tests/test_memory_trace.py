"""Tests on the public traces run if MEMTRADE_TEST_DATA names a folder with them in memory/."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from memtrade_cli.trace_options import TraceFlags
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB
from memtrade_sim.memory_trace import generated_memory_trace

START = 1_741_867_200  # Noon on 13 March 2025.
GWA = "Timestamp [ms];\tCPU usage [%];\tMemory capacity provisioned [KB];\tMemory usage [KB]\n"


def load_trace(path, **flags):
    return TraceFlags(**dict.fromkeys(TraceFlags._fields) | flags).load(path)


@pytest.fixture
def read(tmp_path):
    def read(files, **flags):
        for name, text in ({"export.csv": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return load_trace(tmp_path, **flags)

    return read


def shares(trace):
    return {
        it.name: [None if np.isnan(share) else round(share, 4) for share in it.free_share]
        for it in trace.machines
    }


def table(header, *rows, step=300):
    return f"time,{header}\n" + "".join(f"{START + step * at},{it}\n" for at, it in enumerate(rows))


def answer(*series):
    result = [
        {"metric": labels, "values": [[START + 300 * at, str(it)] for at, it in enumerate(values)]}
        for labels, values in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


class TestOwnExports:
    @pytest.mark.parametrize(
        ("header", "first", "second", "flags"),
        [
            ("mem_used_mb,mem_total_gb", "4096,16", "8192,16", {}),
            ("MemAvailable_kB,MemFree_kB,MemTotal_kB", "12582912,1,16777216", "8388608,1,", {}),
            ("used,total", "4,16", "8,16", {}),
            ("used,total", f"{4 * GIB},{16 * GIB}", f"{8 * GIB},{16 * GIB}", {}),
            ("used,total", "25,16384", "50,16384", {}),
            ("used_gb,available_gb,total_gb", "4,,16", "8,7,16", {}),
            ("used_gib,free_gib", "4,12", "8,8", {}),
            ("memory_gb,mem_used_pct", "16,25", "16,50", {}),
            ("ram_gb,mem%", "16,25", "16,50", {}),
            ("ram_gb,mem%", "4,25", "8,50", {"capacity": "16GiB"}),
            ("system.mem.usable,system.mem.total", "12288,16384", "8192,16384", {}),
            (
                "CounterName,CounterValue",
                "% Used Memory,25",
                "% Used Memory,50",
                {"capacity": "16g"},
            ),
            (
                "key_,value",
                "vm.memory.size[pused],25",
                "vm.memory.size[pused],50",
                {"capacity": "16g"},
            ),
            ("memory,capacity", "4096 MiB,16 GiB", "8G,16G", {}),
            ("memory", "25%", "50%", {"capacity": "16GiB"}),
            ("memory", "25", "50", {"capacity": "16GiB"}),
            ("memory", "4096", "8192", {"capacity": "16GiB"}),
            ("memory", "4", "8", {"capacity": "16GiB", "unit": "gb"}),
            ("mem_free_ratio,swap_used", "0.75,1", "0.5,1", {"capacity": "16g"}),
            ("mem_avg_pct,mem_max_pct,disk_used", "1,25,9", "1,50,9", {"capacity": "16g"}),
            ("frei_gb,gesamt", "12,16", "8,16", {"column": ["free=Frei_GB", "capacity=4"]}),
        ],
    )
    def test_ways_to_say_the_same(self, read, header, first, second, flags):
        trace = read(table(f"host,{header}", f"a,{first}", f"a,{second}"), **flags)
        assert shares(trace) == {"a": [0.75, 0.5]}
        assert (trace.machines[0].capacity_bytes, trace.start_seconds) == (16 * GIB, START)

    @pytest.mark.parametrize(
        "rewrite",
        [
            lambda text: text.replace(",", ";").replace(".", ","),
            lambda text: text.replace(",", "\t").upper(),
            lambda text: "Fleet report, March\n\n" + text.replace("\n", "\r\n\r\n"),
            lambda text: text + ",,\n" + text,
            lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
        ],
    )
    def test_a_long_table_reads_the_same_however_it_is_saved(self, read, rewrite):
        trace = read(rewrite(table("host,mem_pct", *(f"7,{at / 4}" for at in range(300)))))
        assert shares(trace) == {"7": [round(1 - at / 400, 4) for at in range(300)]}
        assert trace.dropped == {}

    def test_a_step_takes_its_lowest_sample_and_a_gap_stays_one(self, read):
        rows = {0: 10, 60: 30, 299: 20, 300: 40, 600: 40, 1200: 50}
        text = "time,mem_pct\n" + "".join(f"{START + at},{it}\n" for at, it in rows.items())
        assert shares(read(text)) == {"export": [0.7, 0.6, 0.6, None, 0.5]}

    def test_coarse_samples_are_held(self, read):
        trace = read(table("mem_pct", 10, 20, step=900))
        assert shares(trace) == {"export": [0.9, 0.9, 0.9, 0.8]}
        assert any("unseen" in line for line in trace.describe())

    @pytest.mark.parametrize("good_rows", [20, 200])
    def test_bad_rows_are_counted_by_reason(self, read, good_rows):
        bad = ["a,,16", "a,-1,16", "a,4,0", ",4,16", "a,4,5,16"]
        text = table("host,used_gb,total_gb", *["a,4,16"] * good_rows, *bad)
        trace = read(text + "never,a,4,16\n0,a,4,16\n9e300,a,4,16\n4000000000,a,4,16\n")
        assert shares(trace) == {"a": [0.75] * good_rows}
        assert trace.dropped == {
            "with too many cells": 1,
            "without a machine": 1,
            "without a time": 1,
            "without a memory value": 1,
            "with negative memory": 1,
            "without a capacity": 1,
            "far in time from the rest": 3,
        }

    def test_date_and_time_of_day_may_be_apart(self, read):
        trace = read("Date,Time,RAM %\n13/03/2025,12:00,10\n13/03/2025,12:05,20\n")
        assert (shares(trace), trace.start_seconds) == ({"export": [0.9, 0.8]}, START)

    def test_relative_times_take_their_unit_from_the_header(self, read):
        assert shares(read("minute,mem_pct\n0,10\n5,20\n")) == {"export": [0.9, 0.8]}

    def test_one_file_settles_dates_and_units_for_its_folder(self, read):
        days = {
            "web-2025-03-12.csv": "12/03/2025 23:55,1",
            "web-2025-03-13.csv": "13/03/2025 0:00,50",
        }
        trace = read({name: f"time,memory\n{row}\n" for name, row in days.items()})
        assert shares(trace) == {"web": [0.99, 0.5]}

    def test_sizes_may_come_from_an_inventory_and_other_files_are_reported(self, read):
        files = {"use.csv": table("host,used_gb", "A,4"), "hosts.csv": "host,total_gb\na,8\n"}
        trace = read(files | {"notes.txt": "Exported by hand"})
        assert shares(trace) == {"a": [0.5]}
        assert "Skipped 1 file" in trace.describe()[-1]

    def test_a_typed_capacity_counts_as_every_size_on_the_command_line(self, read):
        trace = read(table("used_gb", 32), capacity="64GB")
        assert trace.machines[0].capacity_bytes == 64 * 10**9
        assert "64GB is 59.6 GiB" in trace.notes[-1]

    @pytest.mark.parametrize(
        ("text", "flags", "note"),
        [
            (table("host,mem_pct", "a,25", "a,50", step=0), {}, "1 row with the machine and time"),
            (
                table("host,used_gb,total_gb", "a,4,16"),
                {"capacity": "8g"},
                "--capacity is not used",
            ),
            (table("web mem %,db mem %", "25,50", "25,oops", "25,50"), {}, "1 without a memory"),
            (table("host,metric,value", "a,mem_pct,25", "b,total_gb,8"), {}, "Left out 1 machine"),
        ],
    )
    def test_what_is_merged_or_left_out_is_reported(self, read, text, flags, note):
        assert note in "\n".join(read(text, **flags).describe())

    def test_a_row_of_units_is_no_sample(self, read):
        trace = read("time,host,used,total\nUTC,name,MB,MB\n" + f"{START},a,4096,16384\n" * 2)
        assert (shares(trace), sum(trace.dropped.values())) == ({"a": [0.75]}, 1)
        assert "fraction" not in "".join(trace.notes)

    @pytest.mark.parametrize("dump", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
    def test_json_records_are_a_table(self, read, dump):
        rows = [
            {"time": START + 300 * at, "host": "a", "mem_pct": it}
            for at, it in enumerate([25, 50, None])
        ]
        trace = read({"fleet.json": dump(rows)})
        assert (shares(trace), trace.dropped) == ({"a": [0.75, 0.5]}, {"without a memory value": 1})

    def test_metrics_may_share_a_value_column(self, read):
        rows = [*["a,cpu,5"] * 120, "a,mem_total_gb,16", "a,mem_used_gb,4"]
        assert shares(read(table("host,MetricName,Average", *rows))) == {"a": [0.75]}

    @pytest.mark.parametrize(
        ("text", "remedy", "flags"),
        [
            ("time,mem_pct\n03/04/2025 10:00,25\n", "--dates", {"dates": "day-first"}),
            (table("used_gb", 4), "--capacity", {"capacity": "16GiB"}),
            (table("used,total_gb", "16,64"), "--unit", {"unit": "GiB"}),
            (table("used_gb,total_gb", "4096,16"), "--unit", {"unit": "MiB"}),
            (table("memory.used.pct", 0.25), "--unit", {"unit": "fraction"}),
            (table("host,value", "a,25"), "used=", {"column": ["used=*"]}),
            (table("mem_a_x,mem_b_y", "25,50"), "--column", {"column": ["used=mem_a_x"]}),
            (f"{START},a,1,25\n", "--column", {"column": ["used=4"]}),
            (table("box,mem_pct", "1,25", "2,25", step=0), "machine=", {"column": ["machine=box"]}),
        ],
    )
    def test_ambiguity_names_the_flag_that_settles_it(self, read, text, remedy, flags):
        with pytest.raises(InvalidInput, match=remedy):
            read(text)
        assert next(iter(shares(read(text, **flags)).values())) == [0.75]

    @pytest.mark.parametrize(
        "flags",
        [{"days": 0}, {"days": np.nan}, {"machines": 0}, {"capacity": "64"}, {"unit": "pages"}],
    )
    def test_impossible_flags_are_refused(self, read, flags):
        with pytest.raises(InvalidInput, match=next(iter(flags))):
            read(table("mem_pct", 25), **flags)


class TestPrometheus:
    def test_an_end_that_can_be_read_in_two_ways_is_refused(self):
        with pytest.raises(InvalidInput, match="--until cannot be"):
            load_trace("http://127.0.0.1", until="03/04/2025")

    def test_a_number_beyond_any_float_is_refused(self, read):
        result = [{"metric": {}, "values": [[10**400, "1"]]}]
        with pytest.raises(InvalidInput, match="not the answer"):
            read(json.dumps({"status": "success", "data": {"result": result}}))

    def test_available_is_preferred_and_paired_with_total(self, read):
        values = {
            "MemFree": [1, 1],
            "MemAvailable": [6 * GIB, "NaN", 2 * GIB],
            "MemTotal": [8 * GIB],
        }
        series = [
            ({"__name__": f"node_memory_{name}_bytes", "instance": "a:9100"}, it)
            for name, it in values.items()
        ]
        trace = read({"a.json": answer(series[0], series[1]), "b.json": answer(series[2])})
        assert trace.machines[0].capacity_bytes == 8 * GIB
        assert trace.machines[0].free_share[[0, -1]].tolist() == [0.75, 0.25]

    @pytest.mark.parametrize("values", [[0.25, 0.5], [25, 50]])
    def test_a_computed_series_must_be_said_to_be_used_or_free(self, read, values):
        files = {"query.json": answer(({"instance": "a"}, values))}
        with pytest.raises(InvalidInput, match="used or free"):
            read(files)
        assert shares(read(files, column=["free=*"])) == {"a": [0.25, 0.5]}
        assert shares(read(files, column=["used=*"])) == {"a": [0.75, 0.5]}

    @pytest.mark.parametrize(
        "wrapping", ["```json\n{}\n```", "// saved\n{}", "HTTP/1.1 200 OK\r\nDate: x\r\n\r\n{}"]
    )
    def test_an_answer_may_come_wrapped(self, read, wrapping):
        text = answer(({"__name__": "mem_used_percent", "instance": "a"}, [25]))
        assert shares(read({"query.json": wrapping.format(text)})) == {"a": [0.75]}

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ('{"status": "success", "data": {"res', "not whole JSON"),
            ("{'status': 'success'}", "line 1 column 2"),
            ('{"data": [1,\n2 3]}', "line 2 column 3"),
            ("Bad Gateway", "no rows of data, only 'Bad Gateway'"),
            ("<html>401</html>", "web page"),
            ('{"hosts": {"a": [1]}}', "not from Prometheus"),
        ],
    )
    def test_a_failed_download_is_named(self, read, text, cause):
        with pytest.raises(InvalidInput, match=cause):
            read({"query.json": text})

    def test_an_error_answer_is_passed_on(self, read):
        with pytest.raises(InvalidInput, match="too many points"):
            read('{"status": "error", "error": "too many points"}')

    @pytest.mark.parametrize(
        ("name", "header"),
        [
            ("Memory used-data.csv", "web-1,web-2"),
            ("panel.csv", "web-1 memory used,web-2 memory used"),
            ("panel.csv", '"mem_used{host=""web-1"", job=""x""}","mem_used{host=""web-2""}"'),
        ],
    )
    def test_grafana_has_a_column_for_each_machine(self, read, name, header):
        trace = read({name: table(header, "25%,", "50%,10%")})
        assert shares(trace) == {"web-1": [0.75, 0.5], "web-2": [0.9]}


class TestPublishedLayouts:
    def test_bitbrains_months_join_and_machines_sort_by_number(self, read):
        row = GWA + "{};\t1.0;\t6.7108864E7;\t{}\n"
        files = {
            "rnd/2013-7/10.csv": row.format(1375315000, 0),
            "rnd/2013-7/9.csv": row.format(1375315000, 1 << 24),
            "rnd/2013-8/9.csv": row.format(1375315300, 1 << 27),
        }
        trace = read(files, machines=1)
        assert (trace.format, shares(trace)) == ("Grid Workloads Archive", {"9": [0.75, 0]})
        assert trace.machines[0].capacity_bytes == 64 * GIB

    def test_materna_has_german_dates_and_decimals(self, read):
        header = (
            '"Timestamp";"Memory capacity provisioned [KB]";"Memory usage [KB]";"Memory usage [%]"'
        )
        trace = read({"01.csv": f'{header}\n"05.11.2015 00:00:00";"8388608";"2097152";"25,00"\n'})
        assert shares(trace) == {"01": [0.75]}
        assert trace.start_seconds == datetime(2015, 11, 5, tzinfo=UTC).timestamp()

    def test_google_days_join_and_complete_looks_past_the_days_taken(self, read):
        days = {"vm_1_1": 10, "vm_1_3": 30, "vm_2_1": 10, "vm_2_2": 20, "vm_2_3": 30}
        files = {name: f"5.5 {percent}\n" * 288 for name, percent in days.items()}
        assert shares(read(files))["vm_1"] == [0.9] * 288 + [None] * 288 + [0.7] * 288
        assert shares(read(files, complete=True, days=1)) == {"vm_2": [0.9] * 288}

    def test_google_2011_sums_tasks_over_parts(self, read):
        row = "600000000,{}000000,1,0,5,0.1,{}" + ",0" * 13 + "\n"
        files = {
            "task_usage/part-00000-of-00500.csv": row.format(900, 0.1),
            "task_usage/part-00001-of-00500.csv": row.format(750, 0.2),
        }
        assert shares(read(files)) == {"5": [0.8]}
        trace = read({"machine_events/part-00000-of-00001.csv": "0,5,0,Hof=,0.5,0.5\n"})
        assert (shares(trace), trace.machines[0].capacity_bytes) == ({"5": [0.6]}, 32 * GIB)

    def test_google_2019_counts_a_task_in_an_alloc_once(self, read, tmp_path):
        row = {"start_time": "0", "end_time": "300000000", "machine_id": "5"}
        row["average_usage"] = {"memory": 0.125}
        lines = [json.dumps(row | {"alloc_collection_id": alloc}) for alloc in ("0", "77")]
        size = json.dumps({"time": "0", "machine_id": "5", "capacity": {"memory": 0.5}})
        assert shares(read({"usage.json": "\n".join(lines), "events.json": size})) == {"5": [0.75]}
        listed = json.dumps(list(map(json.loads, lines)), indent=2)
        assert shares(read({"usage.json": listed})) == {"5": [0.75]}
        for damaged in (json.dumps(row | {"alloc_collection_id": 1e999}), "[" * 100_000):
            (tmp_path / "usage.json").write_text("\n".join([*lines, damaged]))
            with pytest.raises(InvalidInput, match="whole"):
                load_trace(tmp_path / "usage.json")

    def test_alibaba_with_its_meta_is_read_in_chunks(self, read, monkeypatch):
        monkeypatch.setattr("memtrade_broker.files.sources.BLOCK_CHARACTERS", 1 << 17)
        rows = "".join(f"m_1,{10 * at},41,{at % 30 + 61},,,43.04,33.08,5\n" for at in range(6000))
        files = {"usage.csv": rows + "m_1,0,41,101,,,1,1,5\n", "meta.csv": "m_1,0,9,1,96,100,USING"}
        trace = read(files)
        assert (shares(trace), sum(trace.dropped.values())) == ({"m_1": [0.1] * 200}, 1)

    def test_alibaba_2017_has_the_time_first(self, read):
        rows = "41700,237,23.4,25,42.2,15.8,13.9,12.6\n42000,237,23.4,50,42.2,15.8,13.9,12.6\n"
        trace = read({"server_usage.csv": rows, "server_event.csv": "0,237,add,,64,0.69,1\n"})
        assert (trace.format, shares(trace)) == ("Alibaba", {"237": [0.75, 0.5]})

    def test_cluster_means_have_no_times(self, read):
        trace = read("avg_cpu,avg_mem,avg_assigned_mem\n0.4,0.25,0.6\n0.4,0.5,0.6\n")
        assert shares(trace) == {"export": [0.75, 0.5]}

    def test_two_traces_in_one_folder_are_refused(self, read):
        with pytest.raises(InvalidInput, match="mixes traces"):
            read({"vm_1_1": "1 2\n", "usage.csv": "m_1,0,41,90,,,1,1,5\n"})


class TestGenerated:
    def test_a_machine_depends_on_the_seed_and_not_on_the_fleet(self):
        few, many = (shares(generated_memory_trace(count, 1, 7)) for count in (2, 9))
        assert few.items() < many.items()
        assert few != shares(generated_memory_trace(2, 1, 8))

    def test_the_fleet_has_a_daily_cycle_bursts_and_many_sizes(self):
        machines = generated_memory_trace(100, 4, 0).machines
        free = np.array([it.free_share for it in machines])
        by_hour = free.reshape(100, 4, 24, 12).mean(axis=(0, 1, 3))
        assert by_hour[2] - by_hour[14] > 0.05
        assert 0.001 < (np.diff(free) < -0.05).mean() < 0.02
        assert len({it.capacity_bytes for it in machines}) > 3

    def test_it_says_that_it_is_generated_and_is_bounded(self):
        assert "generated" in load_trace(None).describe()[0]
        with pytest.raises(InvalidInput, match="at most"):
            load_trace(None, days=1e9)


def simple_rule_percent(trace, window_steps):
    """Yield and revoked, for offering the least of the window for an hour after two days."""
    pairs = []
    for machine in trace.machines:
        free = pd.Series(machine.free_share).ffill()
        offered, true = free.rolling(window_steps).min().shift(1), free.rolling(12).min().shift(-11)
        pairs.append(pd.concat([offered, true], axis=1)[576:].dropna().to_numpy())
    offered, true = np.concatenate(pairs).T
    kept = np.minimum(offered, true).sum()
    return 100 * kept / true.sum(), 100 * (1 - kept / offered.sum())


@pytest.mark.parametrize(
    ("name", "flags", "machines", "last_value", "last_hour"),
    [
        ("bitbrains-rnd-2013-8.tar.xz", {"machines": 80}, 80, (99.8, 4.91), (98.2, 1.77)),
        ("google-2011-jobs.tar.xz", {"complete": True}, 69, (100, 0.40), (99.8, 0.16)),
        ("alibaba-2018-machine_usage.csv.xz", {}, 11, (98.2, 36.96), (85.5, 14.28)),
    ],
)
def test_public_traces_give_the_reference_scores(name, flags, machines, last_value, last_hour):
    trace = load_trace(Path(os.environ["MEMTRADE_TEST_DATA"], "memory", name), days=7, **flags)
    assert len(trace.machines) == machines
    for window_steps, (yielded, revoked) in ((1, last_value), (12, last_hour)):
        found = simple_rule_percent(trace, window_steps)
        assert found == (pytest.approx(yielded, abs=0.2), pytest.approx(revoked, rel=0.03))


test_public_traces_give_the_reference_scores.__test__ = "MEMTRADE_TEST_DATA" in os.environ
