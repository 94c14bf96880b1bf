"""How reports write the market's own quantities."""

from decimal import Decimal

from memtrade_protocol.units import SLAB_BYTES, format_size, format_usd


def format_slabs(slabs: int) -> str:
    return format_size(slabs * SLAB_BYTES)


def format_price(price_nanousd_per_gib_hour: int) -> str:
    return f"{format_usd(price_nanousd_per_gib_hour)} per GiB-hour"


def format_chance(probability: float) -> str:
    """Three significant digits, as a percentage with no exponent unless it is minute."""
    percent = f"{probability * 100:.3g}"
    return f"{Decimal(percent):f}%" if probability >= 1e-9 else f"{percent}%"
