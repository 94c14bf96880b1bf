"""What idle memory would earn."""

from dataclasses import dataclass

from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.errors import MemtradeError
from memtrade_protocol.units import GIB

# A new broker's own defaults.
DEFAULT_PRICE_NANOUSD_PER_GIB_HOUR = 400_000
DEFAULT_COMMISSION = 0.05
HOURS_PER_MONTH = 730
BROKER_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class Tariff:
    price_nanousd_per_gib_hour: int = DEFAULT_PRICE_NANOUSD_PER_GIB_HOUR
    commission: float = DEFAULT_COMMISSION
    source: str = "the default"

    def monthly_nanousd(self, size_bytes: int) -> int:
        """If all of it were leased all of the time."""
        gross_nanousd = size_bytes * self.price_nanousd_per_gib_hour * HOURS_PER_MONTH // GIB
        return round(gross_nanousd * (1 - self.commission))


def find_tariff(settings: ProducerSettings, price_nanousd_per_gib_hour: int | None) -> Tariff:
    if price_nanousd_per_gib_hour is not None:
        return Tariff(price_nanousd_per_gib_hour, source="--price")
    if not settings.url:
        return Tariff()
    try:
        with settings.connect(timeout_seconds=BROKER_TIMEOUT_SECONDS) as broker:
            price = broker.price(settings.zone)
    except MemtradeError as error:
        return Tariff(source=f"the default, because the broker gave none: {error}")
    return Tariff(price.price_nanousd_per_gib_hour, price.commission, "the broker's")
