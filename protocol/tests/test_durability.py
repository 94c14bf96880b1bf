"""Durabilities as people write them."""

import pytest

from memtrade_protocol.durability import parse_durability
from memtrade_protocol.errors import InvalidInput


@pytest.mark.parametrize(
    ("text", "canonical", "width", "overhead"),
    [
        (" EC: 8 + 2 ", "ec:8+2", 10, 1.25),
        ("replicas:016", "replicas:16", 16, 16),
        ("disk", "disk", 1, 1),
        ("Disk:/Var/a:b", "disk:/Var/a:b", 1, 1),
    ],
)
def test_a_durability_is_read(text, canonical, width, overhead):
    found = parse_durability(text)
    assert (str(found), found.width, found.overhead) == (canonical, width, overhead)
    assert "/" not in found.for_broker


@pytest.mark.parametrize(
    "text", ["", "ec:4", "ec:0+2", "ec:4+0", "ec:15+2", "replicas:0", "replicas:17", "disk:", 2]
)
def test_anything_else_is_refused_with_the_right_form(text):
    with pytest.raises(InvalidInput, match=r"ec:K\+R|replicas:N"):
        parse_durability(text)
