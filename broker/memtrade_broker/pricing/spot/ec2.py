"""The three EC2 calls that spot prices need, each with a deadline."""

import os
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from memtrade_broker.pricing.spot.history import LINUX, SpotRecord, SpotUnavailable
from memtrade_protocol.units import MIB, NANOUSD_PER_USD

CALL_TIMEOUT_SECONDS = 5.0
LISTING_DEADLINE_SECONDS = 20.0
MAX_PAGES = 100
MAX_FILTER_VALUES = 100

_STALE_CREDENTIALS = {"AuthFailure", "ExpiredToken", "RequestExpired"}


class Refused(SpotUnavailable):
    """AWS answered, but with an error."""


class Ec2:
    """One region. Every failure is a SpotUnavailable."""

    def __init__(self, region: str | None, timeout_seconds: float = CALL_TIMEOUT_SECONDS) -> None:
        self._region = region
        self._timeout_seconds = timeout_seconds
        self._client: Any = None

    def memory_bytes(self, instance_types: Sequence[str]) -> dict[str, int]:
        sizes = {}
        for start in range(0, len(instance_types), MAX_FILTER_VALUES):
            # With InstanceTypes=, one type that the region lacks would fail the whole call.
            names = list(instance_types[start : start + MAX_FILTER_VALUES])
            wanted = [{"Name": "instance-type", "Values": names}]
            for row in self._list("describe_instance_types", "InstanceTypes", Filters=wanted):
                if size_mib := row.get("MemoryInfo", {}).get("SizeInMiB"):
                    sizes[row.get("InstanceType")] = size_mib * MIB
        return sizes

    def prices(self, instance_types: Sequence[str], start_seconds: float) -> list[SpotRecord]:
        """Rows from before the start are kept: each is the price in force at the start."""
        rows = self._list(
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=list(instance_types),
            ProductDescriptions=[LINUX, f"{LINUX} (Amazon VPC)"],
            # An end may not be later than AWS's clock, which ours may be.
            StartTime=datetime.fromtimestamp(start_seconds, UTC),
        )
        return [it for it in map(_record, rows) if it and it.instance_type in instance_types]

    def zone_names_by_id(self) -> dict[str, str]:
        """Names differ between accounts, so only AWS can say which one an id has."""
        zones = self._list("describe_availability_zones", "AvailabilityZones")
        return {zone.get("ZoneId"): zone.get("ZoneName") for zone in zones}

    def _list(self, operation: str, key: str, **query: object) -> Iterator[Any]:
        """The last page may repeat a token, which boto3's paginator takes for an error."""
        deadline = time.monotonic() + LISTING_DEADLINE_SECONDS
        seen: set[str] = set()
        while len(seen) < MAX_PAGES and time.monotonic() < deadline:
            page = self._call(operation, query)
            yield from page.get(key, [])
            token = page.get("NextToken")
            if not token or token in seen:
                return
            seen.add(token)
            query["NextToken"] = token
        raise SpotUnavailable(
            f"AWS did not finish its answer within {MAX_PAGES} pages and "
            f"{LISTING_DEADLINE_SECONDS:.0f}s; name fewer instance types"
        )

    def _call(self, operation: str, query: dict[str, object]) -> Any:
        from botocore import exceptions
        from botocore.parsers import ResponseParserError

        action = f"ec2:{operation.title().replace('_', '')}"
        try:
            self._client = self._client or self._connect()
            return getattr(self._client, operation)(**query)
        except exceptions.NoRegionError as error:
            message = "the zone's name does not tell an AWS region; set AWS_REGION"
            raise SpotUnavailable(message) from error
        except exceptions.NoCredentialsError as error:
            # A client keeps the credentials that it found at first, even none.
            self._client = None
            message = "no AWS credentials were found; set AWS_PROFILE, or use a file or an anchor"
            raise SpotUnavailable(message) from error
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in _STALE_CREDENTIALS:
                self._client = None
            if code == "UnauthorizedOperation":
                raise Refused(f"AWS refused {action}; allow it in the IAM policy") from error
            raise Refused(f"AWS refused {action}: {_one_line(error)}") from error
        except (exceptions.BotoCoreError, ResponseParserError, ValueError) as error:
            raise SpotUnavailable(f"AWS did not answer {action}: {_one_line(error)}") from error

    def _connect(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=self._timeout_seconds,
            read_timeout=self._timeout_seconds,
            # The feed tries again by itself, without holding up its caller.
            retries={"total_max_attempts": 1},
        )
        # Unlike the AWS CLI, boto3 reads only AWS_DEFAULT_REGION.
        region = self._region or os.environ.get("AWS_REGION") or None
        return boto3.Session().client("ec2", region_name=region, config=config)


def _record(row: dict[str, Any]) -> SpotRecord | None:
    """None if the row lacks a time or a price."""
    names = "AvailabilityZone", "AvailabilityZoneId", "InstanceType", "ProductDescription"
    zone, zone_id, kind, product = (row.get(name, "").lower() for name in names)
    try:
        seconds, price = (
            row["Timestamp"].timestamp(),
            round(float(row["SpotPrice"]) * NANOUSD_PER_USD),
        )
    except (KeyError, ValueError, OverflowError):
        return None
    return (
        SpotRecord(seconds, zone or zone_id, zone_id, kind, product, price) if price > 0 else None
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
