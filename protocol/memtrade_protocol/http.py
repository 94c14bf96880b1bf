"""One HTTP call to the broker: a deadline, safe retries, and errors turned into ours."""

import ipaddress
import os
import re
import time
import uuid
from contextlib import closing
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from memtrade_protocol.errors import BrokerUnavailable, InvalidInput, MemtradeError, from_refusal
from memtrade_protocol.models import Problem

DEFAULT_TIMEOUT_SECONDS = 10.0
RETRY_PAUSES_SECONDS = (0.1, 0.4)

Model = TypeVar("Model", bound=BaseModel)


class BrokerHttp:
    def __init__(self, url: str, token: str, timeout_seconds: float) -> None:
        self.url = _checked_url(url)
        self.token = token.strip()
        if not (self.token and self.token.isascii() and self.token.isprintable()):
            raise InvalidInput("the token is empty or has characters that no token has")
        self.timeout_seconds = timeout_seconds
        self._open()

    def _open(self) -> None:
        try:
            self._http = httpx.Client(
                base_url=f"{self.url}/v1",
                headers={"Authorization": f"Bearer {self.token}"},
                trust_env=not is_loopback(httpx.URL(self.url).host),
                # Loading the system's certificates is slow, and plain HTTP has no use for them.
                verify=self.url.startswith("https"),
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInput(
                f"cannot set up a connection ({error}); check the proxy and SSL_CERT_* variables"
            ) from error
        self._pid = os.getpid()

    def close(self) -> None:
        if self._pid == os.getpid():
            self._http.close()

    def call(
        self,
        method: str,
        path: str,
        reply: type[Model],
        body: BaseModel | None = None,
        idempotency_key: str | None = None,
        **query: Any,
    ) -> Model:
        if self._pid != os.getpid():
            self._open()  # The pooled sockets belong to the parent.
        if self._http.is_closed:
            raise BrokerUnavailable("this client has been closed; open a new one")
        if idempotency_key and not re.fullmatch(r"[!-~]+", idempotency_key):
            raise InvalidInput("an idempotency key is printable ASCII without spaces, like a UUID")
        # One key for all attempts makes it safe to retry a write.
        headers = (
            {} if method == "GET" else {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        )
        request = self._http.build_request(
            method,
            path,
            headers=headers,
            params={name: value for name, value in query.items() if value is not None},
            json=body.model_dump(mode="json", exclude_defaults=True) if body else None,
        )
        last_start = time.monotonic() + self.timeout_seconds
        deadline = last_start + (query.get("wait_seconds") or 0)
        for pause in RETRY_PAUSES_SECONDS:
            try:
                return self._send(request, reply, deadline)
            except BrokerUnavailable:
                if time.monotonic() + pause >= last_start:
                    raise
                time.sleep(pause)
        return self._send(request, reply, deadline)

    def _send(self, request: httpx.Request, reply: type[Model], deadline: float) -> Model:
        seconds_left = max(deadline - time.monotonic(), 0.001)
        request.extensions["timeout"] = httpx.Timeout(seconds_left).as_dict()
        try:
            with closing(self._http.send(request, stream=True)) as response:
                content = _read_by(response, deadline)
        except httpx.HTTPError as error:
            raise BrokerUnavailable(
                f"no answer from the broker at {self.url} ({str(error) or type(error).__name__}); "
                "check the URL, or start a local market with `memtrade up`"
            ) from error
        try:
            if response.is_success:
                return reply.model_validate_json(content)
            problem = Problem.model_validate_json(content)
        except ValidationError as error:
            raise self._not_a_broker(response) from error
        raise from_refusal(response.status_code, problem.code, problem.detail, problem.constraint)

    def _not_a_broker(self, response: httpx.Response) -> MemtradeError:
        return BrokerUnavailable(
            f"{self.url} answered {response.status_code} {response.reason_phrase}, "
            "but not as a Memtrade broker does; check the URL and any proxy in front of it"
        )


def _read_by(response: httpx.Response, deadline: float) -> bytes:
    """httpx times each read alone, so a reply that trickles in would never time out."""
    chunks = []
    for chunk in response.iter_bytes():
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("timed out")
        chunks.append(chunk)
    return b"".join(chunks)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked_url(url: str) -> str:
    if "@" in url:  # Not repeated in the message, since it may hold a password.
        raise InvalidInput("the broker URL takes no user or password; set MEMTRADE_TOKEN instead")
    complaint = InvalidInput(f"{url!r} is not a broker URL; write one like https://broker:8470")
    try:
        parsed = httpx.URL(url.strip())
        parsed.raw_host.decode().encode("idna")  # As the resolver will.
    except (httpx.InvalidURL, UnicodeError) as error:
        raise complaint from error
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        raise complaint
    if parsed.port is not None and not 0 < parsed.port < 1 << 16:
        raise complaint
    return str(parsed).rstrip("/").removesuffix("/v1")
