"""Which services to harvest, and how. docs/harvesting.md gives the reason for each default."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from memtrade_producer.harvest.machine import HarvestPolicy, Rule
from memtrade_protocol.settings import Settings
from memtrade_protocol.units import GIB, MIB, Duration, Share, Size

MAX_SERVICES = 256
_USUAL = HarvestPolicy()

Chunk = Annotated[Size, Field(ge=MIB, le=64 * GIB)]
Cooling = Annotated[Duration, Field(gt=0, le=7 * 86_400)]
Threshold = Annotated[Share, Field(gt=0, lt=1)]


class ServiceSettings(BaseModel):
    """One `[[producer.services]]` table."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    cgroup: str | None = None
    unit: str | None = None
    command: Annotated[list[str], Field(min_length=1)] | None = None
    name: str | None = None
    metric: str | None = None
    series: str | None = None
    better: Literal["higher", "lower"] | None = None
    chunk: Chunk | None = None
    cooling: Cooling | None = None
    rule: Rule | None = None
    threshold: Threshold | None = None
    floor: Size | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_plain_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            return {str(name).lower(): value for name, value in table.items()}
        return table

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if [self.cgroup, self.unit, self.command].count(None) != 2:
            raise ValueError("give exactly one of cgroup, unit and command")
        is_endpoint = (self.metric or "").lower().startswith(("http://", "https://"))
        if is_endpoint != (self.series is not None):
            raise ValueError("a Prometheus metric needs both its URL (metric) and a series")
        # Guessing would read a slowdown as good news.
        if (self.metric is None) != (self.better is None):
            raise ValueError("metric and better (higher or lower) go together; give both")
        return self


class HarvestSettings(Settings):
    """A base class of the producer's settings."""

    services: list[ServiceSettings] = Field(default_factory=list, max_length=MAX_SERVICES)
    chunk: Chunk = _USUAL.chunk_bytes
    cooling: Cooling = _USUAL.cooling_seconds
    epoch: Annotated[Duration, Field(ge=0.05, le=3600)] = _USUAL.epoch_seconds
    rule: Rule = _USUAL.rule
    threshold: Threshold = _USUAL.threshold
    floor: Size = _USUAL.floor_bytes

    def policy_for(self, service: ServiceSettings) -> HarvestPolicy:
        return HarvestPolicy(
            chunk_bytes=service.chunk or self.chunk,
            cooling_seconds=service.cooling or self.cooling,
            epoch_seconds=self.epoch,
            rule=service.rule or self.rule,
            threshold=service.threshold or self.threshold,
            floor_bytes=self.floor if service.floor is None else service.floor,
        )
