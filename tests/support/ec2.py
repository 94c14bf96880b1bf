"""A stand-in for the EC2 API on loopback, which real boto3 clients talk to."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


class FakeEc2(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # By the token asked for: rows of (time, zone, type, product, price), and the next token.
        self.pages = {"": ([], "")}
        self.memory_mib = {}
        self.zone_names = {}
        self.refused = set()
        self.raw_answer = None
        self.answering = threading.Event()
        self.answering.set()
        self.calls = []

    def answer(self, query):
        action = query["Action"]
        if self.raw_answer:
            return self.raw_answer
        if action in self.refused:
            error = "<Code>UnauthorizedOperation</Code><Message>No.</Message>"
            return 403, f"<Response><Errors><Error>{error}</Error></Errors></Response>"
        if action == "DescribeSpotPriceHistory":
            rows, token = self.pages[query.get("NextToken", "")]
            tags = "timestamp availabilityZone instanceType productDescription spotPrice"
            body = _items("spotPriceHistorySet", tags, rows) + f"<nextToken>{token}</nextToken>"
        elif action == "DescribeInstanceTypes":
            rows = [(it, f"<sizeInMiB>{mib}</sizeInMiB>") for it, mib in self.memory_mib.items()]
            body = _items("instanceTypeSet", "instanceType memoryInfo", rows)
        else:
            body = _items("availabilityZoneInfo", "zoneId zoneName", self.zone_names.items())
        return 200, f"<{action}Response>{body}</{action}Response>"


def _items(name, tags, rows):
    fields = (zip(tags.split(), row, strict=True) for row in rows)
    items = ("".join(f"<{tag}>{value}</{tag}>" for tag, value in it) for it in fields)
    return f"<{name}>{''.join(f'<item>{item}</item>' for item in items)}</{name}>"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        query = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        region = self.headers["Authorization"].split("/")[2]
        self.server.calls.append(query | {"region": region})
        if not self.server.answering.is_set():
            self.server.answering.wait(30)
            return
        status, body = self.server.answer(query)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def aws_on_loopback(monkeypatch, url):
    """Also hides the developer's own AWS settings, so that nothing can reach an account."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": url,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@contextmanager
def fake_ec2(monkeypatch):
    with FakeEc2() as server:
        aws_on_loopback(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
