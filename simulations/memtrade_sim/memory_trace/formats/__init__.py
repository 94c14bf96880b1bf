"""The named formats. A file is of the first whose signature its start has, or else a table."""

import re

from memtrade_broker.files.sources import WrongKind
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.formats import agents, commands, exports, published, sysstat, table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.readings import Readings

_JSON_FORMATS = [
    (published.GOOGLE_CLUSTER, r'"(average_usage|capacity)":\s*\{', published.read_google_2019),
    ("Prometheus", r'"result":\s*\[|"metric":\s*\{|"error",\s*"error', exports.read_prometheus),
    ("CloudWatch", '"(MetricDataResults|Datapoints)"', exports.read_cloudwatch),
    ("sadf", '"sysstat"', sysstat.read_sadf_json),
]
_TEXT_FORMATS = [
    ("sar", sysstat.SAR, sysstat.read_sar),
    ("sadf", sysstat.SADF_HEADER, sysstat.read_sadf_table),
    ("sadf", r"\t-\tkbmemfree\t", sysstat.read_sadf_values),
    ("vmstat", commands.VMSTAT, commands.read_vmstat),
    ("kubectl top", commands.KUBECTL, commands.read_kubectl_top),
    ("free", commands.FREE, commands.read_free),
    ("Influx", agents.INFLUX, agents.read_influx),
    ("Windows performance monitor", r"(?i)\(PDH-[CT]SV", agents.read_perfmon),
]


def read_file(file: File, into: Readings) -> str:
    """Returns the name of the format."""
    for name, signature, read in _JSON_FORMATS if file.is_json else _TEXT_FORMATS:
        if re.search(signature, file.head):
            try:
                read(file, into)
            except InvalidInput:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                raise WrongKind(f"{file.name} is not a whole {name} export ({error!r})") from error
            return name
    return published.read_headerless(file, into) or table.read_table(file, into)
