import asyncio
import dataclasses
import enum
import itertools
import json
import pickle
import time
from datetime import date
from decimal import Decimal

import pytest

import memtrade
from memtrade_protocol.units import MIB
from tests.support.consumer import PATIENT


@dataclasses.dataclass
class Point:
    x: object


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("bytes from a plain set were unpickled",)


def counter(cache, **options):
    """A memoized function whose result says which real call produced it."""
    calls = itertools.count()

    @cache.memoize(**options)
    def numbered(a=None, b=2000, **more):
        """Counts."""
        return next(calls)

    return numbered


def test_one_call_however_it_is_spelt_runs_once(cache):
    numbered = counter(cache)
    assert {numbered(1), numbered(1, int("2000")), numbered(a=1), numbered(b=2000, a=1)} == {0}
    assert numbered(x=1, y=2) == numbered(y=2, x=1) == 1
    assert numbered({"a": 1, "b": {0, 8}}) == numbered({"b": {8, 0}, "a": 1}) == 2
    text = "shared"
    assert numbered(Point([text, text])) == numbered(Point([text, "".join("shared")])) == 3
    assert (numbered.__name__, numbered.__doc__) == ("numbered", "Counts.")


def test_different_arguments_never_share_a_result(cache):
    numbered = counter(cache)
    arguments = [
        *(None, "None", 0, False, 0.0, -0.0, 1, -1, True, 1.0, "1", b"1", Decimal(1), 10**5000),
        *((), [], {}, set(), ("a", "b"), ("ab",), ["a", "b"], (("a",), "b"), {"a": "b"}, "\ud800"),
        *(Point(1), Point(True), Colour.RED, Colour.BLUE, date(2020, 1, 1), int, "x" * 100_000),
    ]
    expected = list(range(len(arguments)))
    assert [numbered(argument) for argument in arguments] == expected
    assert [numbered(argument) for argument in arguments] == expected


def test_functions_with_one_name_keep_their_own_results(cache):
    def adder(amount):
        return cache.memoize()(lambda number: number + amount)

    assert [adder(amount)(1) for amount in range(5)] == [1, 2, 3, 4, 5]


def test_none_is_cached_and_an_exception_is_not(cache):
    outcomes = [None, KeyError()]

    @cache.memoize()
    def flaky():
        if outcome := outcomes.pop():
            raise outcome

    with pytest.raises(KeyError):
        flaky()
    assert (flaky(), flaky(), outcomes) == (None, None, [])


def test_results_expire_and_can_be_invalidated(cache):
    numbered, brief = counter(cache), counter(cache, ttl="100ms")
    assert (numbered(1), numbered(2), brief()) == (0, 1, 0)
    assert (numbered.invalidate(a=1), numbered.invalidate(1)) == (True, False)
    time.sleep(0.3)
    assert (numbered(1), numbered(2), brief()) == (2, 1, 1)


def test_a_method_needs_a_key_when_its_object_has_no_value(cache):
    class Table:
        def __init__(self, name):
            self.name = name

        def row(self, number):
            return self.name, number

        unkeyed = cache.memoize()(row)
        keyed = cache.memoize(key=lambda self, number: (self.name, number))(row)

    with pytest.raises(TypeError, match="key="):
        Table("a").unkeyed(1)
    assert [Table(name).keyed(1) for name in "aba"] == [("a", 1), ("b", 1), ("a", 1)]
    assert cache.stats().hits == 1


def test_a_result_too_large_for_the_cache_is_still_returned(cache):
    assert len(cache.memoize()(lambda: bytes(65 * MIB))()) == 65 * MIB


def test_bytes_from_a_plain_set_are_never_taken_for_a_result(cache):
    numbered = counter(cache)
    numbered("first")
    (key,) = cache
    genuine, planted = cache.get(key), pickle.dumps(FailsWhenUnpickled())
    for calls, forged in enumerate([planted, genuine[:32] + planted, b""], start=1):
        cache.set(key, forged)
        assert numbered("first") == calls
    assert numbered("second") == 4
    (other_key,) = set(cache) - {key}
    cache.set(other_key, genuine)
    assert numbered("second") == 5


def test_an_unprotected_cache_refuses_pickle_and_accepts_json(client):
    cache = client.cache("64MiB", protection="none", timeout=PATIENT)
    for options in [{}, {"serializer": pickle}]:
        with pytest.raises(memtrade.InvalidInput, match="serializer=json"):
            cache.memoize(**options)
    numbered = counter(cache, serializer=json)
    assert (numbered(1), numbered(2), numbered(1)) == (0, 1, 0)


def test_misuse_is_refused_when_decorating(cache):
    with pytest.raises(TypeError, match="parentheses"):
        cache.memoize(print)
    with pytest.raises(TypeError, match="generator"):
        cache.memoize()(lambda: (yield))
    with pytest.raises(memtrade.InvalidInput, match="ttl"):
        cache.memoize(ttl=0)


def test_a_coroutine_function_caches_its_result(cache):
    calls = itertools.count()

    @cache.memoize(ttl=60)
    async def numbered(argument):
        await asyncio.sleep(0)
        return next(calls)

    async def scenario():
        assert [await numbered(argument) for argument in "aba"] == [0, 1, 0]
        assert await numbered.invalidate("a")
        assert await numbered("a") == 2

    asyncio.run(scenario())
