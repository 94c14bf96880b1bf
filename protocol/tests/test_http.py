"""The broker client's transport, against a scripted server on loopback."""

import json
import pickle
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import BaseModel

from memtrade_protocol import errors
from memtrade_protocol.http import BrokerHttp


class Answer(BaseModel):
    value: int


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append(self.headers)
        status, body = self.server.replies.pop(0)
        self.send_response(status)
        self.end_headers()
        with suppress(ConnectionError):
            for piece in [json.dumps(body).encode()] if isinstance(body, dict) else body:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def post(server, *replies, timeout_seconds=30):
    server.replies = list(replies)
    with closing(BrokerHttp(server.url, " token\n", timeout_seconds)) as http:
        return http.call("POST", "/things", Answer)


def problem(status, **extra):
    return status, {"title": "No", "status": status, "detail": "why", "code": "no", **extra}


def test_a_retried_write_keeps_its_idempotency_key(server):
    assert post(server, problem(503), (502, [b"<html>"]), (201, {"value": 7})).value == 7
    assert len(server.seen) == 3
    assert len({headers["Idempotency-Key"] for headers in server.seen} - {None}) == 1
    assert server.seen[0]["Authorization"] == "Bearer token"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (problem(401), errors.Unauthorized),
        (problem(402), errors.InsufficientFunds),
        (problem(404), errors.NotFound),
        (problem(409), errors.Conflict),
        (problem(409, constraint="zone"), errors.NoCapacity),
        (problem(422), errors.BrokerError),
    ],
)
def test_a_refusal_is_typed_and_not_retried(server, reply, kind):
    with pytest.raises(kind, match="why") as refusal:
        post(server, reply)
    assert len(server.seen) == 1
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.status) == (kind, reply[0])


def test_another_web_server_is_not_taken_for_a_broker(server):
    with pytest.raises(errors.BrokerUnavailable, match="not as a Memtrade broker"):
        post(server, *[(200, [b"Welcome"])] * 3)


def test_a_reply_that_trickles_in_meets_the_deadline(server):
    def trickle():
        for _ in range(600):
            yield b" "
            time.sleep(0.05)

    with pytest.raises(errors.BrokerUnavailable, match="timed out"):
        post(server, (200, trickle()), timeout_seconds=0.5)


def test_loopback_ignores_proxy_variables(server, monkeypatch):
    monkeypatch.setenv("all_proxy", "nonsense://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    assert post(server, (200, {"value": 1})).value == 1


def test_a_closed_client_says_so(server):
    http = BrokerHttp(server.url, "token", 1)
    http.close()
    with pytest.raises(errors.MemtradeError, match="closed"):
        http.call("POST", "/things", Answer)


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/", " \r\n"])
def test_a_pasted_url_is_tidied(server, suffix):
    with closing(BrokerHttp(server.url + suffix, "token", 1)) as http:
        assert http.url == server.url


@pytest.mark.parametrize(
    "url",
    ["localhost:1", "http://", "http://localhost:99999", "http://a..b", "http://u:hush@localhost"],
)
def test_a_bad_url_is_refused_before_any_request(url):
    with pytest.raises(errors.InvalidInput, match="URL") as refusal:
        BrokerHttp(url, "token", 1)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("token", [" ", "a\r\nX-Header: b", "tökén"])
def test_a_token_cannot_break_out_of_its_header(server, token):
    with pytest.raises(errors.InvalidInput, match="token"):
        BrokerHttp(server.url, token, 1)
