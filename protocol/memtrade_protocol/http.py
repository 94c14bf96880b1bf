"""One HTTP call to the broker: a deadline, safe retries, and errors turned into ours."""

import ipaddress
import math
import os
import random
import re
import ssl
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from memtrade_protocol.errors import (
    BrokerUnavailable,
    InvalidInput,
    MemtradeError,
    RateLimited,
    UntrustedBroker,
    from_refusal,
)
from memtrade_protocol.models import Problem

DEFAULT_TIMEOUT_SECONDS = 10.0
# Idle connections outlast the pause between heartbeats, but not a load balancer's timeout.
CONNECTION_LIMITS = httpx.Limits(max_connections=100, keepalive_expiry=55)
RETRY_PAUSES_SECONDS = (0.1, 0.4)
DEFAULT_RETRY_AFTER_SECONDS = 1.0
MIN_RETRY_AFTER_SECONDS = 0.1

Model = TypeVar("Model", bound=BaseModel)
Result = TypeVar("Result")


class BrokerHttp:
    def __init__(
        self,
        url: str,
        token: str,
        timeout_seconds: float,
        *,
        allow_http: bool = False,
        ca_file: Path | None = None,
    ) -> None:
        self.url = _checked_url(url)
        if not allow_http:
            refuse_plain_http(self.url)
        self.ca_file = ca_file.expanduser().absolute() if ca_file else None
        # Loading certificates is slow, and plain HTTP has no use for them.
        self._trust = self.url.startswith("https") and trusting(self.ca_file)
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
                verify=self._trust,
                follow_redirects=False,
                limits=CONNECTION_LIMITS,
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInput(
                f"cannot set up a connection ({error}); check the proxy variables"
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
        def parse(_: httpx.Response, content: bytes) -> Model:
            return reply.model_validate_json(content)

        return self._exchange(method, path, query, parse, body, idempotency_key)

    def download(self, path: str, media_type: str, **query: Any) -> bytes:
        """A file, byte for byte. Its type tells it from a proxy's page."""

        def check(response: httpx.Response, content: bytes) -> bytes:
            if response.headers.get("Content-Type", "").partition(";")[0] != media_type:
                raise self._not_a_broker(response)
            return content

        return self._exchange("GET", path, query, check)

    def _exchange(
        self,
        method: str,
        path: str,
        query: dict[str, Any],
        read: Callable[[httpx.Response, bytes], Result],
        body: BaseModel | None = None,
        idempotency_key: str | None = None,
    ) -> Result:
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
        pauses = iter(RETRY_PAUSES_SECONDS)
        while True:
            try:
                return self._send(request, read, deadline)
            except BrokerUnavailable as error:
                if isinstance(error, RateLimited):
                    # Clients that share a token must not all come back at the same moment.
                    pause = error.retry_after_seconds * random.uniform(1, 1.2)
                else:
                    pause = next(pauses, math.inf)
                if time.monotonic() + pause >= last_start:
                    raise
                time.sleep(pause)

    def _send(
        self,
        request: httpx.Request,
        read: Callable[[httpx.Response, bytes], Result],
        deadline: float,
    ) -> Result:
        seconds_left = max(deadline - time.monotonic(), 0.001)
        request.extensions["timeout"] = httpx.Timeout(seconds_left).as_dict()
        try:
            with closing(self._http.send(request, stream=True)) as response:
                content = _read_by(response, deadline)
        except httpx.HTTPError as error:
            if untrusted := self._untrusted(error):
                raise untrusted from error
            raise BrokerUnavailable(
                f"no answer from the broker at {self.url} ({str(error) or type(error).__name__}); "
                "check the URL, or start a local market with `memtrade up`"
            ) from error
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:  # A proxy's 429 has no JSON.
            seconds = _retry_after_seconds(response.headers.get("Retry-After", ""))
            raise RateLimited(
                f"the broker at {self.url} is limiting this token's requests (429); "
                f"try again in {math.ceil(seconds)} s",
                seconds,
            )
        if response.has_redirect_location:
            raise InvalidInput(
                f"{self.url} redirects to {response.headers['Location'][:200]!r}, and a token "
                "follows no redirect; set the URL to the broker's own address"
            )
        try:
            if response.is_success:
                return read(response, content)
            problem = Problem.model_validate_json(content)
        except ValidationError as error:
            raise self._not_a_broker(response) from error
        raise from_refusal(response.status_code, problem.code, problem.detail, problem.constraint)

    def _untrusted(self, error: BaseException | None) -> UntrustedBroker | None:
        while error and not isinstance(error, ssl.SSLError):
            error = error.__cause__ or error.__context__
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = error.verify_message.rstrip(".")
            return UntrustedBroker(
                f"the certificate of {self.url} is not trusted ({reason}); "
                "check the URL, or set MEMTRADE_CA_FILE to the authority that signed it"
            )
        if error and getattr(error, "reason", "") in (
            "WRONG_VERSION_NUMBER",
            "RECORD_LAYER_FAILURE",
        ):
            return UntrustedBroker(f"{self.url} does not speak TLS; check the scheme and the port")
        return None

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


def _retry_after_seconds(header: str) -> float:
    """The header holds a number of seconds or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header):
        return max(float(header), MIN_RETRY_AFTER_SECONDS)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(mktime_tz(date) - time.time(), MIN_RETRY_AFTER_SECONDS)
    return DEFAULT_RETRY_AFTER_SECONDS


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    """Trust the authorities in `ca_file` alone or, without one, the system's."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise InvalidInput(f"ca_file {ca_file} is not a file of PEM certificates") from error
    except OSError as error:
        raise InvalidInput(f"cannot read ca_file {ca_file}: {error.strerror}") from error


def refuse_plain_http(url: str) -> None:
    parsed = httpx.URL(url)
    if parsed.scheme == "http" and not is_loopback(parsed.host):
        raise InvalidInput(
            f"refusing to send a token to {url} over plain HTTP; use https://, "
            "or set MEMTRADE_ALLOW_HTTP=true on a network that you trust"
        )


def is_loopback(host: str) -> bool:
    """Judged by spelling alone. A resolver may send any name but `localhost` elsewhere."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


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
