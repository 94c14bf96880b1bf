"""Credentials and failures, against a stand-in. tests/monitoring runs a real Prometheus."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from memtrade_protocol.errors import MemtradeError
from memtrade_sim.memory_trace import Query, TraceOptions, read_memory_trace

END = 1_741_867_200
OPTIONS = TraceOptions(days=2, columns={"used": "mem_used_percent"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        asked = dict(parse_qsl(url.query))
        self.server.requests.append(asked | dict(self.headers) | {"path": url.path})
        times = range(round(float(asked["start"])), int(asked["end"]) + 1, 300)
        series = {"metric": {"instance": "db"}, "values": [[it, "25"] for it in times]}
        status, body = next(self.server.replies, (200, {"data": {"result": [series]}}))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], iter([])
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pages_shrink_and_are_retried_and_leave_no_gap(server):
    server.replies = iter([(422, {"error": "too many samples"}), (503, None)])
    query, seen = Query(END, 'job="a"', token="abc", headers={"X-Scope-OrgID": "7"}), []
    url = f"http://{server.address}/prometheus/graph?g0.expr=up"
    [machine] = read_memory_trace(url, OPTIONS, lambda *it: seen.append(it), query).machines
    assert (machine.end_seconds, machine.free_share.tolist()) == (END, [0.75] * 576)
    assert (len(seen), seen[-1][0]) == (8, seen[-1][1])
    assert server.requests[-1].items() >= {
        ("path", "/prometheus/api/v1/query_range"),
        ("query", 'max_over_time(mem_used_percent{job="a"}[5m])'),
        ("Authorization", "Bearer abc"),
        ("X-Scope-OrgID", "7"),
    }


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, None), "MEMTRADE_PROMETHEUS_TOKEN"),
        ((302, None), "302 Found"),
        ((200, "a login page"), "no series"),
        ((200, {"data": {"result": []}}), "no samples"),
    ],
)
def test_a_failure_names_its_cause_and_not_the_password(server, reply, cause):
    server.replies = iter([reply] * 2)
    with pytest.raises(MemtradeError, match=cause) as caught:
        read_memory_trace(f"http://me:hidden@{server.address}", OPTIONS)
    assert "hidden" not in str(caught.value)


def test_credentials_reach_another_machine_over_http_only_if_allowed(server, monkeypatch):
    monkeypatch.setattr("memtrade_sim.memory_trace.sources.prometheus.is_loopback", lambda _: False)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(MemtradeError, match="--allow-http"):
        read_memory_trace(f"http://{server.address}", OPTIONS, query=Query(token="abc"))
    assert not server.requests
    read_memory_trace(
        f"http://{server.address}", OPTIONS, query=Query(token="abc", allow_http=True)
    )
    assert server.requests
