"""The broker client's transport, against a scripted server on loopback."""

import json
import pickle
import ssl
import threading
import time
from contextlib import closing, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from memtrade_protocol import errors
from memtrade_protocol.http import BrokerHttp, refuse_plain_http
from tests.support.certificates import write_certificate


class Answer(BaseModel):
    value: int


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append(self.headers)
        status, body, *headers = self.server.replies.pop(0)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            for piece in [json.dumps(body).encode()] if isinstance(body, dict) else body:
                self.wfile.write(piece)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def post(server, *replies, timeout_seconds=30, **options):
    server.replies = list(replies)
    with closing(BrokerHttp(server.url, " token\n", timeout_seconds, **options)) as http:
        return http.call("POST", "/things", Answer)


def problem(status, **extra):
    return status, {"title": "No", "status": status, "detail": "why", "code": "no", **extra}


def test_a_download_is_kept_byte_for_byte_and_a_proxys_page_is_not_one(server):
    content = b"\xef\xbb\xbfa,b\r\n"
    page = (200, [b"<html>"], ("Content-Type", "text/html"))
    server.replies = [page, (200, [content], ("Content-Type", "text/csv; charset=utf-8"))]
    with closing(BrokerHttp(server.url, "token", 30)) as http:
        assert http.download("/things.csv", "text/csv") == content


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
    with closing(BrokerHttp(server.url + suffix, "token", 30)) as http:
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


@pytest.mark.parametrize(
    "host", ["127.0.0.1:1", "127.8.9.1", "LocalHost", "[::1]:1", "[0::01]", "[::ffff:127.0.0.1]"]
)
def test_plain_http_is_allowed_on_loopback(host):
    with closing(BrokerHttp(f"http://{host}", "token", 1)) as http:
        assert http.url.startswith("http://")


@pytest.mark.parametrize(
    "host",
    [
        *["192.0.2.1", "0.0.0.0", "[::]", "[::ffff:192.0.2.1]", "[2001:db8::1]"],
        *["localhost.example", "a.localhost", "localhost.", "127.0.0.1.example"],
    ],
)
def test_plain_http_is_refused_elsewhere(host):
    refuse_plain_http(f"https://{host}")
    for scheme in ("http", "HTTP"):
        with pytest.raises(errors.InvalidInput, match="MEMTRADE_ALLOW_HTTP"):
            BrokerHttp(f"{scheme}://{host}", "token", 1)  # It connects only when called.


def test_a_redirect_is_not_followed(server):
    with pytest.raises(errors.InvalidInput, match=r"redirects to .*/elsewhere"):
        post(server, (307, {}, ("Location", f"{server.url}/elsewhere")))
    assert len(server.seen) == 1


def test_a_rate_limit_is_waited_out_with_one_idempotency_key(server):
    limited = (429, [b"<html>"], ("Retry-After", "0.15"))
    started = time.monotonic()
    assert post(server, *[limited] * 4, (201, {"value": 7})).value == 7
    assert time.monotonic() - started >= 0.6
    assert len({headers["Idempotency-Key"] for headers in server.seen}) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_beyond_the_deadline_is_an_error_at_once(server, as_date):
    header = formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    with pytest.raises(errors.RateLimited, match="try again in 3") as refusal:
        post(server, (*problem(429), ("Retry-After", header)))
    assert 3500 < pickle.loads(pickle.dumps(refusal.value)).retry_after_seconds <= 3600


@pytest.mark.parametrize("header", ["", "-1", "nan", "9" * 400, "Mon, 1 Jan 99999 00:00:00 GMT"])
def test_an_unreadable_retry_after_counts_as_a_second(server, header, monkeypatch):
    # Only for the client: threads that other tests have left may be sleeping too.
    clock = SimpleNamespace(**vars(time) | {"sleep": (pauses := []).append})
    monkeypatch.setattr("memtrade_protocol.http.time", clock)
    assert post(server, (429, {}, ("Retry-After", header)), (200, {"value": 1})).value == 1
    assert pauses == [pytest.approx(1.1, abs=0.1)]


def serve_tls(server, directory, **options):
    certificate, key = write_certificate(directory, **options)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.url, server.connections = server.url.replace("http", "https"), 0

    def get_request():
        server.connections += 1
        connection, peer = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), peer

    server.get_request = get_request
    return certificate


def test_https_trusts_the_ca_file_or_else_the_system(server, tmp_path, monkeypatch):
    certificate = serve_tls(server, tmp_path)
    assert post(server, (200, {"value": 1}), ca_file=certificate).value == 1
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert post(server, (200, {"value": 2})).value == 2
    with pytest.raises(errors.UntrustedBroker, match="MEMTRADE_CA_FILE"):
        post(server, ca_file=write_certificate(tmp_path, "other")[0])


@pytest.mark.parametrize(
    ("flaw", "reason"), [({"days": -1}, "expired"), ({"address": "127.0.0.2"}, "mismatch")]
)
def test_a_bad_certificate_is_named_and_not_retried(server, tmp_path, flaw, reason):
    certificate = serve_tls(server, tmp_path, **flaw)
    with pytest.raises(errors.UntrustedBroker, match=reason):
        post(server, ca_file=certificate)
    assert (server.connections, server.seen) == (1, [])


@pytest.mark.parametrize(
    ("name", "complaint"), [("missing", "cannot read"), (".", "cannot read"), ("empty", "PEM")]
)
def test_a_bad_ca_file_is_named(tmp_path, name, complaint):
    (tmp_path / "empty").touch()
    with pytest.raises(errors.InvalidInput, match=complaint):
        BrokerHttp("https://127.0.0.1", "token", 1, ca_file=tmp_path / name)
