"""What the names of EC2 instance types and zones say, without asking AWS."""

import re

from memtrade_protocol.units import GIB

INSTANCE_TYPE = re.compile(r"[a-z][a-z0-9-]*\d[a-z0-9-]*\.[a-z0-9-]*[a-z]")
_ZONE_NAME = re.compile(
    r"((?:eusc-)?[a-z]{2}(?:-gov|-iso[a-z]?)?-[a-z]+-\d+)(?:[a-z]|-[a-z0-9-]+)?"
)
_ZONE_ID = re.compile(r"([a-z]{2})(g?)(ne|nw|se|sw|[nsewc])(\d+)(?:-[a-z0-9]+)*-(?:az|wlz)\d+")
_COMPASS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}

# Within a family, memory is in proportion to size. These are GiB for one xlarge.
_GIB_BY_FAMILY = {
    family: gib
    for families, gib in [
        ("c3 c4 g2", 7.5),
        ("a1", 8),
        ("c5n", 10.5),
        ("m1 m3", 15),
        ("t2 t3 t3a t4g h1 d3en im4gn g4dn g4ad g5", 16),
        ("m2", 17.1),
        ("is4gen", 24),
        ("r3 r4 i2 i3 d2 g3 g3s cr1 p3", 30.5),
        ("i3en i4i i4g d3 z1d", 32),
        ("x1 p2 f1", 61),
        ("x2gd x2idn x8g", 64),
        ("x1e", 122),
        ("x2iedn x2iezn", 128),
    ]
    for family in families.split()
}
_REGULAR_FAMILY = re.compile(r"([cmr])[4-8](?:[agi]?d?n?|b|zn)(?:-flex)?")
_GIB_BY_CLASS = {"c": 8, "m": 16, "r": 32}
_XLARGES_BY_SIZE = {
    "nano": 1 / 32,
    "micro": 1 / 16,
    "small": 1 / 8,
    "medium": 1 / 4,
    "large": 1 / 2,
    "xlarge": 1,
}
_GIB_BY_IRREGULAR_TYPE = {
    "c1.medium": 1.7,
    "c1.xlarge": 7,
    "c5n.9xlarge": 96,
    "c5n.18xlarge": 192,
    "cc2.8xlarge": 60.5,
    "cg1.4xlarge": 22.5,
    "hi1.4xlarge": 60.5,
    "hs1.8xlarge": 117,
    "m1.small": 1.7,
    "p2.16xlarge": 732,
    "t1.micro": 0.613,
}


def memory_from_name(instance_type: str) -> int | None:
    """Bytes of memory, or None where the name does not tell, as for `.metal` types."""
    if instance_type in _GIB_BY_IRREGULAR_TYPE:
        return round(_GIB_BY_IRREGULAR_TYPE[instance_type] * GIB)
    family, _, size = instance_type.partition(".")
    regular = _REGULAR_FAMILY.fullmatch(family)
    gib = _GIB_BY_FAMILY.get(family, _GIB_BY_CLASS[regular[1]] if regular else None)
    multiple = re.fullmatch(r"([1-9][0-9]{0,2})xlarge", size)
    xlarges = int(multiple[1]) if multiple else _XLARGES_BY_SIZE.get(size)
    return round(gib * xlarges * GIB) if gib and xlarges else None


def is_zone_id(zone: str) -> bool:
    return _ZONE_ID.fullmatch(zone) is not None


def region_of(zone: str) -> str | None:
    """`us-east-1` for itself, for `us-east-1a` and for `use1-az4`; None for other names."""
    if name := _ZONE_NAME.fullmatch(zone):
        return name[1]
    if zone_id := _ZONE_ID.fullmatch(zone):
        area, government, compass, number = zone_id.groups()
        direction = "".join(_COMPASS[letter] for letter in compass)
        return f"{area}{'-gov' if government else ''}-{direction}-{number}"
    return None
