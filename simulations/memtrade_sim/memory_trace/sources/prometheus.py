"""Asks Prometheus, or a service with its API, a page at a time."""

import re
from collections.abc import Iterator
from typing import Any

import httpx
import tenacity

from memtrade_protocol.errors import InvalidInput, MemtradeError
from memtrade_protocol.http import is_loopback, trusting
from memtrade_sim.memory_trace.formats.exports import Found, prometheus_series
from memtrade_sim.memory_trace.formats.series import machine_of
from memtrade_sim.memory_trace.measures import Measure, Role, unit_in
from memtrade_sim.memory_trace.model import STEP_SECONDS, STEPS_PER_DAY
from memtrade_sim.memory_trace.readings import FLAG_ROLES, FLAGGED, Readings
from memtrade_sim.memory_trace.sources.query import Query
from memtrade_sim.parallel import Progress

# Prometheus itself gives a query two minutes.
TIMEOUT = httpx.Timeout(130, connect=10)
_WORKING_SET = "container_memory_working_set_bytes"


class _TooLarge(MemtradeError):
    """A shorter range may be answered."""


class _Busy(MemtradeError):
    """The same request may be answered later."""


def read_prometheus(url: str, query: Query, into: Readings, progress: Progress | None) -> str:
    """Returns the address, without any password."""
    start, end = query.span_seconds(into.options.days)
    with _connect(url, query) as client:
        address = str(client.base_url).rstrip("/")
        for queries in _attempts(query.select.strip("{} "), into):
            for done, (measure, text) in enumerate(queries.items()):
                for reached, series in _pages(client, text, start, end, into):
                    for labels, seconds, values in series:
                        # Each value is for the five minutes before its time.
                        machine = machine_of(labels, into) or "machine"
                        into.add(machine, seconds - STEP_SECONDS / 2, {measure: values})
                    if progress:
                        progress(
                            done * (end - start) + reached - start, len(queries) * (end - start)
                        )
            if any(it.role != "capacity" for series in into.series.values() for it in series):
                return address
            into.series.clear()
    raise InvalidInput(
        f"{address} has no samples of memory in the {(end - start) / 86_400:g} days asked for; "
        "check --select and --until, or without node_exporter, windows_exporter or cAdvisor, "
        "give a query with --column used=QUERY"
    )


def _attempts(select: str, into: Readings) -> list[dict[Measure, str]]:
    """Sets of queries. Each is asked only if those before it find no use of memory."""

    def worst(metric: str, role: Role, *matchers: str) -> dict[Measure, str]:
        series = f"{metric}{{{','.join(filter(None, [*matchers, select]))}}}"
        function = "min_over_time" if role == "available" else "max_over_time"
        return {Measure(metric, role, "bytes"): f"{function}({series}[5m])"}

    columns, own = into.options.columns, {}
    for flag in columns.keys() & FLAG_ROLES:
        text, role = columns[flag], FLAG_ROLES[flag]
        into.unmatched.discard(flag)
        [query] = worst(text, role).values() if re.fullmatch(r"[\w:]+", text) else [text]
        own[Measure(text, role, unit_in(text), FLAGGED)] = query
    if columns.keys() & {"used", "free"}:
        return [own]
    nodes = (
        worst("node_memory_MemAvailable_bytes", "available")
        | worst("node_memory_MemTotal_bytes", "capacity")
        | worst("windows_memory_available_bytes", "available")
        | worst("windows_memory_physical_total_bytes", "capacity")
        | worst("windows_cs_physical_memory_bytes", "capacity")
    )
    size = worst("machine_memory_bytes", "capacity") | own
    [containers] = worst(_WORKING_SET, "used", 'image!=""', 'container!="POD"').values()
    total = Measure(f"the sum of {_WORKING_SET}, without the system's own", "used", "bytes")
    summed = f"sum by ({columns.get('machine', 'instance')}) ({containers})"
    return [nodes | own, worst(_WORKING_SET, "used", 'id="/"') | size, {total: summed} | size]


def _connect(url: str, query: Query) -> httpx.Client:
    try:
        given = httpx.URL(url)
        headers = httpx.Headers({"Authorization": f"Bearer {query.token}"} if query.token else {})
        headers.update(query.headers)
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidInput("the URL or a header is malformed; write https://HOST:9090") from error
    password = given.password or query.password or ""
    is_local = is_loopback(given.host)
    if (
        (headers or given.username)
        and given.scheme == "http"
        and not (is_local or query.allow_http)
    ):
        raise InvalidInput(
            f"refusing to send credentials to {given.host} over plain HTTP; use https://, "
            "or pass --allow-http on a network that you trust"
        )
    # People copy the address of the web page or of the API.
    path = re.sub(r"/(graph|query|api/v1(/\w*)?)/?$", "", given.path)
    return httpx.Client(
        base_url=given.copy_with(userinfo=b"", path=path, query=None, fragment=None),
        auth=(given.username, password) if given.username else None,
        headers=headers,
        verify=trusting(query.ca_file),
        timeout=TIMEOUT,
        trust_env=not is_local,
    )


def _pages(
    client: httpx.Client, text: str, start: int, end: int, into: Readings
) -> Iterator[tuple[int, list[Found]]]:
    """A day at a time, or less once the server has found that too much."""
    steps = STEPS_PER_DAY
    while start < end:
        reached = min(start + steps * STEP_SECONDS, end)
        # The last millisecond of each step, so that a window of 5m is that step.
        span = {"start": f"{start + STEP_SECONDS - 1}.999", "end": reached, "step": STEP_SECONDS}
        try:
            answer = _ask(client, {"query": text, **span})
        except _TooLarge:
            if not (steps := steps // 4):
                raise
            continue
        for warning in answer.get("warnings") or []:
            into.note(f"Prometheus warns: {warning}")
        yield reached, prometheus_series(answer["data"]["result"], "the server's reply")
        start = reached


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_Busy),
    wait=tenacity.wait_exponential(0.5),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)
def _ask(client: httpx.Client, parameters: dict[str, Any]) -> Any:
    server = f"Prometheus at {client.base_url}"
    try:
        reply = client.get("api/v1/query_range", params=parameters)
    except httpx.HTTPError as error:
        # The text of a protocol error may quote a header.
        reason = "a header is malformed" if isinstance(error, httpx.LocalProtocolError) else error
        hint = (
            "name its authority with --ca-file" if "CERTIFICATE" in str(error) else "check the URL"
        )
        raise MemtradeError(f"{server} did not answer ({reason}); {hint}") from None
    try:
        answer = reply.json()
    except ValueError:
        answer = None
    status = f"{server} answered {reply.status_code} {reply.reason_phrase}"
    match reply.status_code, answer:
        case 200, {"data": {"result": list()}}:
            return answer
        case 401 | 403, _:
            raise MemtradeError(
                f"{status}; set MEMTRADE_PROMETHEUS_TOKEN, or write https://USER@HOST and set "
                "MEMTRADE_PROMETHEUS_PASSWORD"
            )
        case 400, {"error": cause}:
            raise InvalidInput(f"{status} ({cause}); check --select and --column")
        case 422, {"error": cause}:
            raise _TooLarge(f"{status} ({cause}); choose fewer machines with --select")
        case 429 | 500 | 502 | 503 | 504, _:
            raise _Busy(f"{status}; try again, or choose fewer machines with --select")
    raise MemtradeError(f"{status} and no series; give the address under which /api/v1 lies")
