from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrade_protocol import units
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB

READINGS = {
    units.parse_size: {
        "512MiB": 512 * MIB,
        "512 Mi": 512 * MIB,
        "1.5 GB": 1_500_000_000,
        "2g": 2 * GIB,
        " .5\xa0GiB\r": 512 * MIB,
        "4096 bytes": 4096,
        4096: 4096,
        1e9: 10**9,
    },
    units.parse_rate: {
        "100MiB/s": 100 * MIB,
        "100MB/s": 100_000_000,
        "100mb/s": 100_000_000,
        "100MBps": 100_000_000,
        "100Mbps": 12_500_000,
        "100Mb/s": 12_500_000,
        "1 Gbit/s": 125_000_000,
        5000: 5000,
    },
    units.parse_duration: {
        "90s": 90,
        "1h30m": 5400,
        "1 hour 30 mins": 5400,
        "1.5H": 5400,
        "250ms": 0.25,
        "500us": 0.0005,
        "7": 7,
        1e-05: 0.00001,
        timedelta(days=1): 86_400,
    },
    units.parse_share: {"1%": 0.01, "100 %": 1, "0.05": 0.05, 1: 1},
    units.parse_usd: {
        "$12.50": 12_500_000_000,
        "12.5 USD": 12_500_000_000,
        "$1,250.00": 1_250_000_000_000,
        0.0006: 600_000,
    },
}
NONSENSE = ["", "lots", "-1", "1,5", "1,250", "12,34.5", "9" * 400, True, None, float("inf")]


@pytest.mark.parametrize(
    ("parse", "typed", "meant"),
    [(parse, typed, meant) for parse, cases in READINGS.items() for typed, meant in cases.items()],
)
def test_quantities_are_read_as_people_type_them(parse, typed, meant):
    assert parse(typed) == meant


@pytest.mark.parametrize("parse", READINGS)
def test_nonsense_is_refused_with_an_example(parse):
    for typed in NONSENSE:
        with pytest.raises(InvalidInput, match="write one like"):
            parse(typed)


@pytest.mark.parametrize(
    ("parse", "typed"),
    [(units.parse_duration, "1h30"), (units.parse_share, "5"), (units.parse_size, "1iB")],
)
def test_a_missing_unit_is_not_guessed(parse, typed):
    with pytest.raises(InvalidInput):
        parse(typed)


@given(st.integers(0, 10**17))
def test_printed_money_reads_back_exactly(amount_nanousd):
    assert units.parse_usd(units.format_usd(amount_nanousd)) == amount_nanousd


@given(st.integers(0, 10**8))
def test_printed_whole_seconds_read_back_exactly(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds


def test_amounts_print_in_a_fitting_unit():
    assert units.format_size(1536 * MIB) == "1.5 GiB"
    assert units.format_duration(5400) == "1h30m"
    assert units.format_usd(-833) == "-$0.000000833"
    assert units.format_usd(1250 * 10**9) == "$1,250.00"


def test_sizes_round_up_to_whole_slabs():
    assert [units.slabs_for(size) for size in (0, 1, 64 * MIB, 64 * MIB + 1)] == [0, 1, 1, 2]
