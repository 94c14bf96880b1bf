"""CloudWatch as moto imitates it on loopback. It has not been run against AWS."""

import json
import time
from pathlib import Path

import boto3
import pytest

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB
from memtrade_sim.memory_trace import Query, TraceOptions, read_memory_trace
from tests.support.commands import Shell
from tests.support.ec2 import aws_on_loopback

START = int(time.time()) // 300 * 300 - 4 * 3600
STEPS = 36
URL = "cloudwatch://us-east-1"
OPTIONS = TraceOptions(days=0.25)


@pytest.fixture(scope="module")
def cloudwatch(serve):
    address = serve(Path(".tools/moto/bin/moto_server").absolute(), "-H", "127.0.0.1", "-p", "{}")
    with pytest.MonkeyPatch.context() as patch:
        aws_on_loopback(patch, f"http://{address}")
        client = boto3.Session().client("cloudwatch", "us-east-1")

        def put(metric, values, **dimensions):
            named = [{"Name": name, "Value": value} for name, value in dimensions.items()]
            client.put_metric_data(Namespace="CWAgent", MetricData=[
                {"MetricName": metric, "Dimensions": named, "Value": value,
                 "Timestamp": START + 300 * step + 60 * at}
                for step in range(STEPS) for at, value in enumerate(values(step))
            ])  # fmt: skip

        put("mem_used_percent", lambda _: [10, 25], InstanceId="i-idle", InstanceType="r5.large")
        put("mem_used_percent", lambda step: [50 + step], InstanceId="i-busy")
        put("mem_total", lambda _: [32 * GIB], InstanceId="i-busy")
        put("mem_used_percent", lambda _: [99], AutoScalingGroupName="web")
        put(
            "Memory Available MBytes",
            lambda _: [4096, 2048],
            InstanceId="i-windows",
            InstanceType="m5.large",
        )
        put("swap_used_percent", lambda _: [99], InstanceId="i-idle")
        yield client


def summary(trace):
    return {
        it.name: (
            it.capacity_bytes / GIB,
            it.start_seconds,
            len(it.free_share),
            round(it.free_share[-1], 4),
        )
        for it in trace.machines
    }


def test_each_machine_has_its_worst_sample_and_its_size(cloudwatch):
    assert summary(read_memory_trace(URL, OPTIONS)) == {
        "i-busy": (32, START, STEPS, 0.15),
        "i-idle": (16, START, STEPS, 0.75),
        "i-windows": (8, START, STEPS, 0.25),
    }
    assert list(
        summary(read_memory_trace(URL, OPTIONS, query=Query(select="InstanceId=i-busy")))
    ) == ["i-busy"]


def test_one_command_goes_from_the_region_to_a_plan(cloudwatch):
    plan = Shell().json(
        "sim", "market", URL, "--days", 0.25, "--spot", 0.003, "--consumers", "30%", "--keep", "90%"
    )["plan"]
    assert (list(plan["producers"]), plan["saving_nanousd_per_month"] > 0) == (["i-idle"], True)


def test_a_saved_answer_is_read_as_a_file(cloudwatch, tmp_path):
    answer = cloudwatch.get_metric_statistics(
        Namespace="CWAgent", MetricName="mem_used_percent", Statistics=["Maximum"], Period=300,
        Dimensions=[{"Name": "InstanceId", "Value": "i-busy"}],
        StartTime=START, EndTime=time.time(),
    )  # fmt: skip
    (tmp_path / "i-busy.json").write_text(json.dumps(answer, default=str))
    assert summary(read_memory_trace(tmp_path))["i-busy"][1:] == (START, STEPS, 0.15)


def test_a_region_without_the_agent_is_explained(cloudwatch):
    with pytest.raises(InvalidInput, match="CloudWatch agent"):
        read_memory_trace("cloudwatch://eu-west-1", OPTIONS)
