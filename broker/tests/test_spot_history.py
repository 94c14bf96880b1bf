import gzip
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from memtrade_broker.pricing.spot.catalog import read_instance_sizes
from memtrade_broker.pricing.spot.instances import memory_from_name, region_of
from memtrade_broker.pricing.spot.reading import read_spot_history
from memtrade_protocol.errors import InvalidInput

KEYS = ["AvailabilityZone", "InstanceType", "ProductDescription", "SpotPrice", "Timestamp"]
ROWS = [
    ["us-east-1a", "r5.large", "Linux/UNIX", "0.064000", "2024-05-21T06:00:00+00:00"],
    ["us-east-1a", "r5.large", "Red Hat Enterprise Linux", "0.001000", "2024-05-20T09:00:00Z"],
    ["us-east-1a", "r5.large", "Linux/UNIX", "0.032000", "2024-05-20T06:00:00.000Z"],
    ["us-east-1b", "m5.large", "Linux/UNIX (Amazon VPC)", "0.024000", "2024-05-20T18:00:00Z"],
    ["us-east-1a", "r5.large", "Linux/UNIX", "0.032000", "2024-05-20T08:00:00+02:00"],
]
START = datetime(2024, 5, 20, 6, tzinfo=UTC).timestamp()
DAY = 86_400
OBJECTS = [dict(zip(KEYS, row, strict=True)) for row in ROWS]


def lines(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


FORMS = {
    "json": json.dumps({"SpotPriceHistory": OBJECTS, "NextToken": ""}, indent=2),
    "json pages": "".join(json.dumps({"SpotPriceHistory": [it]}) for it in OBJECTS),
    "json lines": "\n".join(map(json.dumps, OBJECTS)).lower(),
    "json lists": json.dumps(ROWS),
    "text": lines([["SPOTPRICEHISTORY", *row] for row in ROWS] + [["NEXTTOKEN", "abc"]], "\t"),
    "text with ids": lines([["SPOTPRICEHISTORY", it[0], "use1-az1", *it[1:]] for it in ROWS], "\t"),
    "pasted text": lines([["SPOTPRICEHISTORY", *row] for row in ROWS], "   "),
    "tsv": lines([row[::-1] for row in ROWS], "\t"),
    "table": "-----\n|  DescribeSpotPriceHistory  |\n+---+\n||  SpotPriceHistory  ||\n|+--+--+|\n"
    + "".join(f"||  {' | '.join(row)}  ||\n" for row in [KEYS, *ROWS]),
    "fenced json": f"```json\n{json.dumps(OBJECTS)}\n```\n",
    "csv": lines([KEYS, *ROWS]),
    "upper case": lines([KEYS, *ROWS]).upper(),
    "date and time": lines([[*KEYS[:4], "Date", "Time"], *ROWS])
    .replace("T0", ",0")
    .replace("T1", ",1"),
}
FORMS["spreadsheet"] = "Spot prices 2024;;;;\r\n\r\n" + lines([KEYS, [""] * 5, *ROWS], ";").replace(
    ";0.", ";0,"
).replace("2024-05-20T", "20.05.2024 ").replace("2024-05-21T", "21.05.2024 ")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "history").write_text(text)
        return read_spot_history(tmp_path / "history", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_history(read, form):
    history = read(FORMS[form])
    assert history.times_seconds == [START, START + DAY]
    assert history.prices_nanousd_per_gib_hour == [2_000_000, 3_000_000]
    assert history.dropped == {"duplicate": 1, "of another product": 1}


@pytest.mark.parametrize(
    "time",
    [
        "20/05/2024 06:00",
        "5/20/24 6:00 AM",
        "20.05.2024 08:00 CEST",
        "Mon 20 May 2024 08:00:00 GMT+2",
        "2024/05/20 06:00",
        "202405200600",
        "1716184800000",
        "45432,25",
    ],
)
def test_the_usual_spellings_of_a_time(read, time):
    assert read(f"time;type;price\n{time};r5.large;$0,032").times_seconds == [START]


@pytest.mark.parametrize("form", ["zip", "gztar", "bztar", "xztar"])
def test_a_compressed_file_inside_an_archive(tmp_path, form):
    (folder := tmp_path / "spot").mkdir()
    (folder / "a").write_bytes(gzip.compress(FORMS["csv"].encode("utf-16")))
    archive = Path(shutil.make_archive(str(folder), form, folder))
    assert read_spot_history(archive).prices_nanousd_per_gib_hour == [2_000_000, 3_000_000]
    archive.write_bytes(archive.read_bytes()[:150])
    with pytest.raises(InvalidInput, match=archive.name):
        read_spot_history(archive)


def test_a_day_may_be_a_spreadsheets_number(read):
    assert read("date,type,price\n45432,r5.large,0.032").times_seconds == [START - 6 * 3600]


def test_selecting(read):
    assert read(FORMS["csv"], zone="US-EAST-1A").at(START + DAY) == 4_000_000
    assert read(FORMS["text with ids"], zone="use1-az1").records == 3
    assert read(FORMS["csv"], instance_type="m5.large").at(0) == 3_000_000
    assert read(FORMS["csv"], instance_type="m5.large", instance_memory="4GiB").at(0) == 6_000_000
    assert read("time,price\n2024-05-20,0.032", instance_type="r5.large").at(0) == 2_000_000


def test_one_early_dear_type_does_not_set_the_opening_price(read):
    rows = ["01:00,p3.2xlarge,3.0", "06:00,r5.large,0.032", "07:00,m5.large,0.032"]
    history = read("time,type,price\n" + "".join(f"2024-05-20 {row}\n" for row in rows))
    assert (history.start_seconds, history.at(0)) == (START, 2_000_000)


def test_a_retired_type_stops_setting_the_price(read):
    history = read("time,type,price\n2016-01-01,r4.large,0.001\n2024-05-20,r5.large,0.032")
    assert history.at(START) == 2_000_000


def test_an_archive_with_bad_rows_and_other_files(tmp_path):
    (folder := tmp_path / "spot").mkdir()
    bad = [[*ROWS[0][:3], price, ROWS[0][4]] for price in ("n/a", "0", "-0.1", "")]
    bad += [[*ROWS[0][:4], "never"], ["us-east-1a", "r5.metal", *ROWS[0][2:]]]
    (folder / "a.csv").write_text(lines([KEYS, *ROWS, *bad]))
    (folder / "b").write_text('{"SpotPriceHistory": []}')
    (folder / "notes.txt").write_text("Fetched on Monday.")
    history = read_spot_history(shutil.make_archive(str(folder), "gztar", folder))
    assert history.prices_nanousd_per_gib_hour == [2_000_000, 3_000_000]
    assert history.describe() == (
        "3 spot prices over 1d (cheapest of 2 instance types in 2 zones); rows dropped: "
        "1 duplicate, 1 file(s) without spot prices, 1 of another product, "
        "1 of unknown memory size, 5 unreadable"
    )


@pytest.mark.parametrize(
    "listing",
    [
        {"InstanceTypes": [{"InstanceType": "r5.metal", "MemoryInfo": {"SizeInMiB": 786432}}]},
        [{"instance_type": "x", "memory": None}, {"instance_type": "r5.metal", "memory": "768"}],
    ],
)
def test_sizes_from_a_list_of_instances(read, tmp_path, listing):
    (path := tmp_path / "instances.json").write_text(json.dumps(listing))
    assert read("time,type,price\n2024-05-20,r5.metal,0.768", instances=path).at(0) == 1_000_000


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "holds no spot prices"),
        (FORMS["json"][:200], {}, "not whole JSON"),
        ("time,machine,used\n2024-05-20,a,0.5", {}, "no price column"),
        ("time,price a,price b\n2024-05-20,0.1,0.2", {}, "may both be the price"),
        ("time,type,price\n03/04/2024,r5.large,0.1", {}, "day or the month first"),
        ("time,type,price\n2024-05-20,r5.metal,0.1", {}, "r5.metal.* not known"),
        (FORMS["csv"], {"zone": "eu-west-3a"}, "only us-east-1a, us-east-1b"),
        (FORMS["csv"], {"instance_memory": "16GiB"}, "2 instance types"),
        (FORMS["csv"], {"instance_memory": "16"}, "means bytes"),
    ],
    ids=range(9),
)
def test_a_refusal_names_its_cause(read, text, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text, **options)


def test_regions_of_zone_ids():
    ids = ["use1-az4", "apne1-az2", "usgw1-az1", "cac1-az1", "rack-7"]
    regions = ["us-east-1", "ap-northeast-1", "us-gov-west-1", "ca-central-1", None]
    assert list(map(region_of, ids)) == regions


def test_regions_of_zone_names_in_every_partition():
    regions = ["cn-northwest-1", "us-gov-east-1", "us-iso-west-1", "eu-isoe-west-1"]
    for region in [*regions, "eusc-de-east-1"]:
        assert region_of(region) == region_of(f"{region}a") == region


def test_of_two_prices_for_one_moment_the_lower_holds(read):
    history = read("time,type,price\n2024-05-20,r5.large,0.096\n2024-05-20,r5.large,0.032")
    assert (history.at(START), history.dropped) == (2_000_000, {"undercut at the same moment": 1})


class TestPublicData:
    # Not collected without the data, since a skip fails in CI.
    __test__ = "MEMTRADE_TEST_DATA" in os.environ
    prices = Path(os.environ.get("MEMTRADE_TEST_DATA", "")) / "prices"

    def test_sizes_from_names_agree_with_the_published_list(self):
        sizes = read_instance_sizes(self.prices / "ec2-instances-2017-11.json.xz")
        assert len(sizes) == 88
        assert {name: memory_from_name(name) for name in sizes} == sizes

    def test_public_histories(self):
        old = read_spot_history(
            self.prices / "spot-us-east-1-2016.tar.xz", instance_type="r3.large"
        )
        assert (old.records, old.records + sum(old.dropped.values())) == (8700, 269_359)
        assert max(old.prices_nanousd_per_gib_hour) == round(1.75e9 / 15.25)
        mixed = read_spot_history(self.prices / "spot-eu-west-3-2020.csv.xz")
        assert mixed.records + sum(mixed.dropped.values()) == 15_366
        assert mixed.dropped["of another product"] == 15_366 - 4106
        path = self.prices / "spot-all-regions-2022-05-31.tsv.zst"
        wide = read_spot_history(path, zone="us-east-2", instance_type="r3.large")
        assert wide.at(wide.end_seconds) == round(0.019e9 / 15.25)
