"""One machine as each tool writes it: 32 GiB, of which 24, 20 and then 16 are available."""

import json
from datetime import UTC, datetime, timedelta

START = datetime(2025, 3, 13, 23, 55, tzinfo=UTC)
SHARES = [0.75, 0.625, 0.5]
# The time of each sample, and its available GiB.
SAMPLES = [(START + timedelta(minutes=5 * at), 24 - 4 * at) for at in range(3)]
SAR_NAMES = "kbmemfree kbavail kbmemused %memused kbbuffers kbcached kbcommit %commit".split()  # noqa: SIM905


def lines(row):
    return "".join(row(time, gib) + "\n" for time, gib in SAMPLES)


def sar_cells(gib):
    used = 31 - gib
    cells = [1 << 20, gib << 20, used << 20, f"{used / 0.32:.2f}", 0, (gib - 1) << 20, 9, "1.00"]
    return list(map(str, cells))


def sar(date="03/13/25", clock="%H:%M:%S", host="db"):
    before = f"{START - timedelta(minutes=5):{clock}}"
    return (
        f"Linux 6.1.0-31-amd64 ({host}) \t{date} \t_x86_64_\t(2 CPU)\n\n"
        f"{before}     LINUX RESTART\t(2 CPU)\n\n{before}  {'  '.join(SAR_NAMES)}\n"
        + lines(lambda time, gib: f"{time:{clock}}  {'  '.join(sar_cells(gib))}")
        + f"Average:  {'  '.join(sar_cells(3))}\n\n"
        + f"{before}  a/s b/s c/s d/s e/s f/s g/s h/s\n{START:{clock}}  1 1 1 1 1 1 1 1\n"
    )


def free(shift=10, date="%a %b %e %T UTC %Y\n"):
    return lines(
        lambda time, gib: (
            f"{time:{date}}        total  used  free  shared  buff/cache  available\n"
            f"Mem:  {32 << shift}  {32 - gib << shift}  {1 << shift}  0  {gib << shift}  "
            f"{gib << shift}\nSwap:  {64 << shift}  0  {64 << shift}"
        )
    )


def vmstat(shift=20):
    return (
        "procs ---------memory-------- ---swap-- ---io--- -system-- -----cpu----- --timestamp--\n"
        " r  b swpd free buff cache   si so bi bo in cs us sy id wa st gu   CET\n"
    ) + lines(
        lambda time, gib: (
            f" 1  0 0 {1 << shift} {2 << shift} {gib - 3 << shift} 0 0 2 5 30 60 1 0 99 0 0 0 "
            f"{time + timedelta(hours=1):%F %T}"
        )
    )


def influx_table(number, measurement, field, size):
    return (
        "#group,false,false,true,false,false,true,true,true\n"
        ",result,table,_start,_time,_value,_field,_measurement,host\n"
    ) + lines(
        lambda time, gib: (
            f",,{number},2025-03-01T00:00:00Z,{time:%FT%TZ},{size(gib) << 30},{field},"
            f"{measurement},db"
        )
    )


def cloudwatch_result(key, label, value):
    newest_first = SAMPLES[::-1]
    times, values = (
        [it.isoformat() for it, _ in newest_first],
        [value(it) for _, it in newest_first],
    )
    return {"Id": key, "Label": label, "Timestamps": times, "Values": values}


def prometheus_series(name, size, **labels):
    values = [[time.timestamp(), str(size(gib) << 30)] for time, gib in SAMPLES]
    return {"metric": {"__name__": name, "instance": "db"} | labels, "values": values}


def prometheus(*series):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": series}})


WORKING_SET = "container_memory_working_set_bytes"
# By file name. Those that give no size are in UNSIZED too.
EXPORTS = {
    "sar.txt": sar(),
    "sar-us.txt": sar("03/13/2025", "%I:%M:%S %p"),
    "sar-finnish.txt": sar("13.03.2025", "%H.%M.%S").replace(".00\n", ",00\n"),
    "sar-japanese.txt": sar("2025年03月13日", "%H時%M分%S秒"),
    "sar-10.txt": sar().replace("kbavail", "kbother"),
    "sadf.csv": "# hostname;interval;timestamp;CPU;%user\ndb;300;2025-03-13 23:55:00 UTC;-1;1.00\n"
    f"# hostname;interval;timestamp;{';'.join(SAR_NAMES)}\n"
    "db;-1;2025-03-13 23:50:00 UTC;LINUX-RESTART\t(2 CPU)\n"
    + lines(lambda time, gib: f"db;300;{time:%F %T} UTC;{';'.join(sar_cells(gib))}"),
    "sadf.txt": lines(
        lambda time, gib: "\n".join(
            f"db\t300\t{time:%F %T} UTC\t-\t{name}\t{cell}"
            for name, cell in zip(SAR_NAMES, sar_cells(gib), strict=True)
        )
    ),
    "sadf.json": json.dumps({"sysstat": {"hosts": [{"nodename": "db", "statistics": [
        {"timestamp": {"date": f"{time:%F}", "time": f"{time:%T}"},
         "memory": {"memfree": 1 << 20, "avail": gib << 20, "memused": 8 << 20,
                    "memused-percent": 25.0, "buffers": 0, "cached": 0}}
        for time, gib in SAMPLES
    ]}]}}),
    "free-m.txt": free(),
    "free-k.txt": free(20, "%s\n"),
    "free-h.txt": lines(
        lambda time, gib: f"{time:%FT%TZ} Speicher:32Gi  7,5Gi  1,0Gi  0B  512Mi  9Gi  {gib}Gi"
    ),
    "free-old.txt": lines(
        lambda time, gib: f"{time:%F %T}\n  total used free shared buffers cached\n"
        f"Mem: 32768 31744 1024 0 1024 {gib - 2 << 10}\n-/+ buffers/cache: 1 2"
    ),
    "vmstat.txt": vmstat(),
    "vmstat-M.txt": vmstat(10),
    "kubectl.txt": lines(
        lambda time, gib: f"{time:%FT%TZ}\nNAME  CPU(cores)  CPU(%)  MEMORY(bytes)  MEMORY(%)\n"
        f"db  250m  6%  {32 - gib << 10}Mi  {(32 - gib) * 100 // 32}%\n"
        "down  <unknown>  <unknown>  <unknown>  <unknown>"
    ),
    "influx.csv": "\n".join([
        influx_table(0, "swap", "total", lambda _: 64),
        influx_table(1, "mem", "available", lambda gib: gib),
        influx_table(2, "mem", "total", lambda _: 32),
        influx_table(3, "disk", "used", lambda _: 9),
    ]),
    "influx-1.csv": "name,tags,time,mean_available,mean_total\n" + lines(
        lambda time, gib: f'mem,"dc=a,host=db",{time:%FT%TZ},{gib << 30},{32 << 30}\n'
        f'swap,"dc=a,host=db",{time:%FT%TZ},1,{64 << 30}'
    ),
    "perfmon.csv": '"(PDH-CSV 4.0) (W. Europe Standard Time)(-60)",'
    '"\\\\DB\\LogicalDisk(C:)\\Free Megabytes","\\\\DB\\Memory\\Available KBytes",'
    '"\\\\DB\\Memory\\% Committed Bytes In Use"\n' + lines(
        lambda time, gib: f'"{time + timedelta(hours=1):%m/%d/%Y %T}.250","9","{gib << 20}"," "'
    ),
    "netdata.csv": "time,free,used,cached,buffers\n" + lines(
        lambda time, gib: f"{time:%F %T},1024.5,{32 - gib << 10},{gib - 2 << 10},1023.5"
    ),
    "netdata.json": json.dumps({
        "labels": ["time", "used", "free", "cached", "buffers"],
        "data": [[time.timestamp(), 32 - gib << 10, gib << 10, 0, 0] for time, gib in SAMPLES],
    }),
    "cloudwatch.json": json.dumps({"MetricDataResults": [
        cloudwatch_result("a", "i-0db CPUUtilization", lambda _: 99),
        cloudwatch_result("b", "i-0db mem_used_percent", lambda gib: 100 - gib / 0.32),
        cloudwatch_result("c", "i-0db mem_total", lambda _: 32 << 30),
    ]}),
    "cloudwatch-statistics.json": json.dumps({"Label": "mem_used_percent", "Datapoints": [
        {"Timestamp": time.isoformat(), "Average": 1, "Maximum": 100 - gib / 0.32}
        for time, gib in SAMPLES
    ]}),
    "node-exporter.json": prometheus(
        prometheus_series("node_memory_MemAvailable_bytes", lambda gib: gib, pod="exporter-1"),
        prometheus_series("node_memory_MemTotal_bytes", lambda _: 32),
        prometheus_series("node_memory_SwapFree_bytes", lambda _: 1),
    ),
    "cadvisor.json": prometheus(
        prometheus_series(WORKING_SET, lambda gib: 32 - gib, id="/"),
        prometheus_series(WORKING_SET, lambda _: 1, id="/kubepods/a", pod="a"),
        prometheus_series("container_memory_usage_bytes", lambda _: 31, id="/"),
        prometheus_series("machine_memory_bytes", lambda _: 32),
    ),
    "Memory Basic-data-2025-03-14.csv": '"Time","RAM Total","RAM Used","RAM Free","SWAP Used"\n'
    + lines(lambda time, gib: f"{time:%F %T},32 GiB,{32 - gib}.0 GiB,512 MiB,0 B"),
}  # fmt: skip
UNSIZED = {"vmstat.txt", "vmstat-M.txt", "perfmon.csv", "cloudwatch-statistics.json"}
