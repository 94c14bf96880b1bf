"""All that a cache needs to reach its broker, long after its client was made."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from memtrade_protocol.client import BrokerClient
from memtrade_protocol.http import DEFAULT_TIMEOUT_SECONDS


@dataclass(frozen=True)
class Access:
    url: str
    token: str = field(repr=False)
    allow_http: bool
    ca_file: Path | None

    @classmethod
    def of(cls, broker: BrokerClient) -> Self:
        return cls(broker.url, broker.token, broker.allow_http, broker.ca_file)

    def connect(self, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> BrokerClient:
        return BrokerClient(
            self.url,
            self.token,
            timeout_seconds=timeout_seconds,
            allow_http=self.allow_http,
            ca_file=self.ca_file,
        )
