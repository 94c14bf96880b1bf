"""A small valid file of each kind that users give us, and the reader that takes it."""

import json
from functools import partial
from itertools import islice

from memtrade_broker.pricing.spot.catalog import read_instance_sizes
from memtrade_broker.pricing.spot.reading import read_spot_history
from memtrade_broker.settings import BrokerSettings
from memtrade_producer.settings import ProducerSettings
from memtrade_sim.key_trace import open_key_trace
from memtrade_sim.memory_trace import TraceOptions, read_memory_trace
from memtrade_sim.miss_curves import read_miss_curves
from memtrade_sim.miss_curves.statistics import read_statistics
from tests.support.fleet_exports import EXPORTS

START_SECONDS = 1_741_867_200
STEPS = range(6)
# One line of a key trace may stand for any number of requests, which are read as a stream.
MOST_KEYS = 1000


def rows(header, row):
    return header + "".join(row(step) + "\n" for step in STEPS)


def date(step):
    return f"2025-03-13 12:{5 * step:02}:00"


def seconds(step):
    return START_SECONDS + 300 * step


def series(name, size_bytes):
    values = [[seconds(step), str(size_bytes(step))] for step in STEPS]
    return {"metric": {"__name__": name, "instance": "web-1:9100"}, "values": values}


def spot_price(step):
    return {
        "AvailabilityZone": "us-east-1a",
        "InstanceType": "r5.large",
        "ProductDescription": "Linux/UNIX",
        "SpotPrice": f"0.0{32 + step}500",
        "Timestamp": f"2024-05-{20 + step}T06:00:00+00:00",
    }


def read_keys(path):
    with open_key_trace(path) as trace:
        return list(islice(trace.keys, MOST_KEYS))


PROMETHEUS_SERIES = [
    series("node_memory_MemAvailable_bytes", lambda step: (20 + step) << 30),
    series("node_memory_MemTotal_bytes", lambda _: 64 << 30),
]
MEMORY_TRACES = {
    "fleet.csv": rows(
        "time,host,mem_used_gb,mem_total_gb\n", lambda n: f"{date(n)},web-1,2{n}.5,64"
    ),
    "Memory used.csv": rows("Time,web-1,web-2\n", lambda n: f"{date(n)},4{n}.5%,1{n}.25%"),
    "metrics.csv": rows(
        "time,host,metric,value\n",
        lambda n: (
            f"{seconds(n)},db,MemAvailable_kB,{n + 1}048576\n{seconds(n)},db,MemTotal_kB,8388608"
        ),
    ),
    "records.jsonl": rows(
        "",
        lambda n: json.dumps(
            {"time": date(n), "host": "db", "mem_used_gb": 1.5 + n, "mem_total_gb": 16}
        ),
    ),
    "prometheus.json": json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": PROMETHEUS_SERIES}}
    ),
    "bitbrains.csv": rows(
        "Timestamp [ms];\tCPU usage [%];\tMemory capacity provisioned [KB];\tMemory usage [KB]\n",
        lambda n: f"{seconds(n)};\t1.5;\t6.7108864E7;\t{n + 1}048576.0",
    ),
    "machine_usage.csv": rows("", lambda n: f"m_1,{300 * n},41,6{n},,,43.04,33.08,5"),
    "task_usage.csv": rows(
        "", lambda n: f"{600 + 300 * n}000000,{900 + 300 * n}000000,1,0,5,0.1,0.2{n}" + ",0" * 13
    ),
    "instance_usage.jsonl": rows(
        "",
        lambda n: json.dumps(
            {
                "start_time": f"{300 * n}000000",
                "end_time": f"{300 * n + 300}000000",
                "machine_id": "5",
                "average_usage": {"memory": 0.125},
            }
        ),
    ),
    "vm_1_1": rows("", lambda n: f"5.5 3{n}.25"),
}
TOOLS = {
    name: EXPORTS[name]
    for name in ["sar.txt", "sadf.csv", "sadf.json", "free-m.txt", "vmstat.txt", "kubectl.txt",
                 "influx.csv", "perfmon.csv", "netdata.json", "cloudwatch.json"]
}  # fmt: skip
KEY_TRACES = {
    "keys.txt": rows("", lambda n: f"user:{n % 4}"),
    "requests.csv": rows("time,key,op_count\n", lambda n: f"{date(n)},user:{n % 4},{n + 1}"),
    "blocks.lis": rows("", lambda n: f"{100 * n} 3 0 {n}"),
}
CURVES = {
    "curves.csv": rows("name,size_mib,miss_ratio\n", lambda n: f"web,{64 << n},0.{9 - n}5"),
    "results.txt": rows(
        "", lambda n: f"web LRU cache size {1000 << n}, 900 req, miss ratio 0.{9 - n}5"
    ),
}
SPOT_HISTORIES = {
    "spot.json": json.dumps({"SpotPriceHistory": list(map(spot_price, STEPS))}, indent=1),
    "spot.csv": rows(",".join(spot_price(0)) + "\n", lambda n: ",".join(spot_price(n).values())),
}
STATISTICS = rows(
    "cluster,key size,value size,request rate (kqps)\n", lambda n: f"cluster{n},20,8{n},1.5"
)
INSTANCES = json.dumps(
    {"InstanceTypes": [{"InstanceType": "r5.large", "MemoryInfo": {"SizeInMiB": 16384}}]}
)
PRODUCER = """\
url = "https://broker.example"
zone = "rack-7"

[producer]
lend = "8GiB"
headroom = "1.5GiB"
fabrics = ["host"]
allow_http = false
"""
BROKER = """\
log_format = "json"

[broker]
heartbeat_timeout = "15s"
rate_limit = 200
rate_burst = 10000
"""

SAMPLES = {
    name: (reader, text)
    for reader, texts in [
        (read_memory_trace, MEMORY_TRACES),
        (partial(read_memory_trace, options=TraceOptions(capacity_bytes=32 << 30)), TOOLS),
        (read_keys, KEY_TRACES),
        (read_miss_curves, CURVES),
        (read_statistics, {"statistics.csv": STATISTICS}),
        (read_spot_history, SPOT_HISTORIES),
        (read_instance_sizes, {"instances.json": INSTANCES}),
        (ProducerSettings.load, {"producer.toml": PRODUCER}),
        (BrokerSettings.load, {"broker.toml": BROKER}),
    ]
    for name, text in texts.items()
}
