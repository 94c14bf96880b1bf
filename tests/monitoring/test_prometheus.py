"""A real Prometheus, behind TLS and a password, that scrapes a real node_exporter.

Its past week is a generated fleet, so every share that comes back can be checked.
"""

import json
import ssl
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from memtrade_protocol.units import GIB
from memtrade_sim.memory_trace import Query, TraceOptions, generated_memory_trace, read_memory_trace
from tests.support.commands import Shell, eventually

TOOLS = Path(".tools/prometheus/usr/bin").absolute()
PASSWORD = "test"
PASSWORD_HASH = "$2b$04$8vq2bMlLrJTVSn5xOYhsIehkhwsBHkKS3JiBwWM3TCFEpdNVqWdLq"
END = int(time.time()) // 300 * 300 - 4 * 3600
START = END - 7 * 86_400
FLEET = generated_memory_trace(4, 7, seed=0).machines


def week(metric, labels, values):
    """Each step has a sample at its first moment, and another in its middle."""
    for step, pair in enumerate(values):
        for offset, value in zip((0, 150), pair, strict=True):
            yield f"{metric}{{{labels}}} {value:.0f} {START + 300 * step + offset}\n"


def history():
    for number, it in enumerate(FLEET):
        free, size = (
            it.free_share * it.capacity_bytes,
            np.full((len(it.free_share), 2), it.capacity_bytes),
        )
        pairs = np.c_[free, free + GIB // 8][:, :: (-1) ** number]
        node = f'job="node",instance="{it.name}"'
        yield from week("node_memory_MemAvailable_bytes", node, pairs)
        yield from week("node_memory_MemTotal_bytes", node, size)
        for job in ("root", "pods") if number == 0 else ():
            host = f'job="{job}",instance="{it.name}"'
            yield from week("machine_memory_bytes", host, size)
            for cgroup in ["/a", "/b", *["/"] * (job == "root")]:
                labels = f'{host},id="{cgroup}"' + ',image="x"' * (cgroup != "/")
                used = (size - pairs) / (1 if cgroup == "/" else 4)
                yield from week("container_memory_working_set_bytes", labels, used)
    yield "# EOF\n"


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    exporter = serve(
        TOOLS / "prometheus-node-exporter", "--web.listen-address=127.0.0.1:{}",
        "--collector.disable-defaults", "--collector.meminfo",
    )  # fmt: skip
    scrape = {
        "job_name": "live",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [exporter]}],
    }
    web = {
        "basic_auth_users": {"reader": PASSWORD_HASH},
        "tls_server_config": {"cert_file": "cert.pem", "key_file": "key.pem"},
    }
    (folder / "config.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    (folder / "web.yml").write_text(json.dumps(web))
    (folder / "week.txt").write_text("".join(history()))
    for command in [
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem "
        "-addext subjectAltName=IP:127.0.0.1",
        f"{TOOLS}/promtool tsdb create-blocks-from openmetrics -q "
        "--max-block-duration=200h week.txt data",
    ]:
        subprocess.run(command.split(), cwd=folder, check=True, timeout=120)
    address = serve(
        TOOLS / "prometheus", "--web.listen-address=127.0.0.1:{}",
        f"--config.file={folder}/config.yml", f"--web.config.file={folder}/web.yml",
        f"--storage.tsdb.path={folder}/data",
        # Too few for a day of the fleet, so the pages must shrink.
        "--query.max-samples=1000",
    )  # fmt: skip
    trust = ssl.create_default_context(cafile=folder / "cert.pem")
    with httpx.Client(
        base_url=f"https://{address}", auth=("reader", PASSWORD), verify=trust, trust_env=False
    ) as client:
        eventually(
            lambda: exporter in client.get("api/v1/query?query=node_memory_MemTotal_bytes").text
        )
        yield SimpleNamespace(
            url=f"https://reader@{address}",
            ca_file=folder / "cert.pem",
            exporter=exporter,
            client=client,
        )


def read(server, select, **options):
    query = Query(END, select, password=PASSWORD, ca_file=server.ca_file)
    return read_memory_trace(server.url, TraceOptions(**options), query=query).machines


def assert_same(found, expected):
    assert [(it.name, it.capacity_bytes, it.start_seconds) for it in found] == [
        (it.name, it.capacity_bytes, START) for it in expected
    ]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.free_share, theirs.free_share, atol=1e-6)


def test_a_week_comes_back_step_for_step(server):
    assert_same(read(server, 'job="node"'), FLEET)


def test_cadvisor_gives_its_root_cgroup_or_else_the_sum_of_its_containers(server):
    assert_same(read(server, 'job="root"'), FLEET[:1])
    [machine] = read(server, 'job="pods"')
    np.testing.assert_allclose(1 - machine.free_share, (1 - FLEET[0].free_share) / 2, atol=1e-6)


def test_a_query_of_the_users_own(server):
    query = "min_over_time(node_memory_MemAvailable_bytes[5m]) / node_memory_MemTotal_bytes"
    found = read(server, "", columns={"free": query, "capacity": "node_memory_MemTotal_bytes"})
    assert_same(found, FLEET)


def test_a_saved_answer_is_read_as_a_file(server, tmp_path):
    asked = {
        "query": '{__name__=~"node_memory_Mem.*"}',
        "start": START,
        "end": START + 3599,
        "step": 150,
    }
    (tmp_path / "fleet.json").write_text(server.client.get("api/v1/query_range", params=asked).text)
    for ours, theirs in zip(read_memory_trace(tmp_path).machines, FLEET, strict=True):
        np.testing.assert_allclose(ours.free_share, theirs.free_share[:12], atol=1e-6)


def test_one_command_goes_from_the_url_to_a_plan(server, tmp_path):
    # The step that holds the first scrapes has not ended yet.
    flags = ["--ca-file", server.ca_file, "--until", int(time.time()) + 300, "--spot", "0.003"]
    shell = Shell(MEMTRADE_PROMETHEUS_PASSWORD=PASSWORD)
    text = shell.run("sim", "market", server.url, *flags, "--report", tmp_path / "savings.html")
    print(text)
    assert text.startswith("Prometheus: 5 machines with ")
    assert server.exporter in text
    assert text.index("Results") < text.index("enrol these first") < text.index("today's price")
    assert "enrol these first" in (tmp_path / "savings.html").read_text()


def test_each_failure_names_its_remedy(server):
    right, wrong = (Shell(MEMTRADE_PROMETHEUS_PASSWORD=it) for it in (PASSWORD, "wrong"))
    command = ["sim", "forecast", server.url, "--ca-file", server.ca_file]
    assert "--ca-file" in right.complaint(*command[:3])
    assert "MEMTRADE_PROMETHEUS_PASSWORD" in wrong.complaint(*command)
    assert "parse error" in right.complaint(*command, "--select", "job=node")
    assert "no samples" in right.complaint(*command, "--select", 'job="absent"')
