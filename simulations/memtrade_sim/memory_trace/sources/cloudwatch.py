"""Asks CloudWatch for the memory metrics of its agent."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np

from memtrade_broker.pricing.spot.instances import memory_from_name
from memtrade_protocol.errors import InvalidInput, MemtradeError
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.model import STEP_SECONDS
from memtrade_sim.memory_trace.readings import FLAG_ROLES, Readings
from memtrade_sim.memory_trace.sources.query import Query
from memtrade_sim.parallel import Progress

NAMESPACE = "CWAgent"
TIMEOUT_SECONDS = 60
# The API takes 500, but then the progress bar would hardly move.
BATCH_METRICS = 50
# In order of preference. The last two are from Windows.
USES = [
    Measure("mem_available_percent", "available", "percent"),
    Measure("mem_used_percent", "used", "percent"),
    Measure("mem_available", "available", "bytes"),
    Measure("mem_used", "used", "bytes"),
    Measure("Memory Available MBytes", "available", "MiB"),
    Measure("Memory Available Bytes", "available", "bytes"),
]
SIZE = Measure("mem_total", "capacity", "bytes")
SIZE_BY_TYPE = Measure("the dimension InstanceType", "capacity", "bytes", (1,))


def read_cloudwatch(url: str, query: Query, into: Readings, progress: Progress | None) -> None:
    """`url` is cloudwatch://REGION/NAMESPACE, in which both parts may be left out."""
    import boto3
    from botocore import exceptions
    from botocore.config import Config

    region, _, namespace = url.partition("://")[2].partition("/")
    start, end = (datetime.fromtimestamp(it, UTC) for it in query.span_seconds(into.options.days))
    config = Config(connect_timeout=10, read_timeout=TIMEOUT_SECONDS, retries={"mode": "standard"})
    try:
        # Unlike the AWS CLI, boto3 reads only AWS_DEFAULT_REGION.
        client = boto3.Session().client(
            "cloudwatch", region or os.environ.get("AWS_REGION"), config=config
        )
        wanted = list(_metrics(client, namespace or NAMESPACE, query.select, into))
        for first in range(0, len(wanted), BATCH_METRICS):
            queries = [
                _query(at, *it[1:])
                for at, it in enumerate(wanted[first : first + BATCH_METRICS], first)
            ]
            pages = client.get_paginator("get_metric_data").paginate(
                MetricDataQueries=queries, StartTime=start, EndTime=end
            )
            for result in pages.search("MetricDataResults[]"):
                machine, measure, metric = wanted[int(result["Id"][1:])]
                if result.get("StatusCode") in ("InternalError", "Forbidden"):
                    raise MemtradeError(
                        f"CloudWatch answered {result['StatusCode']} for {machine}; try again"
                    )
                seconds = np.array([it.timestamp() for it in result["Timestamps"]])
                into.add(machine, seconds, {measure: np.array(result["Values"])})
                if size := memory_from_name(_dimensions(metric).get("InstanceType", "")):
                    into.add(machine, seconds, {SIZE_BY_TYPE: np.full(len(seconds), size)})
            if progress:
                progress(first + len(queries), len(wanted))
    except exceptions.NoRegionError as error:
        raise InvalidInput("no AWS region is set; write it as in cloudwatch://us-east-1") from error
    except exceptions.NoCredentialsError as error:
        raise MemtradeError("no AWS credentials were found; set AWS_PROFILE") from error
    except (exceptions.ClientError, exceptions.BotoCoreError, ValueError) as error:
        raise MemtradeError(
            f"CloudWatch did not answer ({error}); check the region, and that "
            "cloudwatch:ListMetrics and cloudwatch:GetMetricData are allowed"
        ) from error
    if not into.series:
        raise InvalidInput(
            f"{url} has no samples of a machine's memory in {namespace or NAMESPACE}; EC2 reports "
            "none by itself, so have the CloudWatch agent collect mem_used_percent and mem_total"
        )


def _metrics(
    client: Any, namespace: str, select: str, into: Readings
) -> Iterator[tuple[str, Measure, Any]]:
    """Each machine's best metric of use, and that of its size, since each metric read is billed."""
    pairs = [it.strip().partition("=") for it in select.split(",") if it.strip()]
    filters = [{"Name": name, "Value": value.strip('"')} for name, _, value in pairs]
    columns = into.options.columns
    own = {it: into.measure(columns[it]) for it in FLAG_ROLES if it in columns}
    uses = [it for flag, it in own.items() if it and flag != "capacity"] or USES
    best: dict[tuple[str, bool], Measure] = {}
    for measure in [*uses, own.get("capacity") or SIZE]:
        pages = client.get_paginator("list_metrics").paginate(
            Namespace=namespace, MetricName=measure.label, Dimensions=filters
        )
        for metric in pages.search("Metrics[]"):
            # A metric with no such dimension is the agent's summary of a group of machines.
            keys = [columns["machine"]] if "machine" in columns else ["InstanceId", "host"]
            if machine := next(filter(None, map(_dimensions(metric).get, keys)), None):
                into.unmatched.discard("machine")
                if best.setdefault((machine, measure.role == "capacity"), measure) == measure:
                    yield machine, measure, metric


def _query(at: int, measure: Measure, metric: Any) -> dict[str, Any]:
    worst = "Minimum" if measure.role == "available" else "Maximum"
    return {"Id": f"m{at}", "MetricStat": {"Metric": metric, "Period": STEP_SECONDS, "Stat": worst}}


def _dimensions(metric: Any) -> dict[str, str]:
    return {it["Name"]: it["Value"] for it in metric.get("Dimensions", [])}
