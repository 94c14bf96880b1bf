"""Placing stripes, and their chance of loss, against brute force."""

from collections import Counter
from itertools import combinations, combinations_with_replacement, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrade_broker.leases.coding_sets import Layout, Seat, Stripe, place_stripes
from memtrade_broker.leases.loss import loss_probability
from memtrade_broker.leases.placement import Demand, Offer

quickly = settings(deadline=None, database=None, derandomize=True)


def place(rooms, width, stripes, most_slabs=1000):
    offers = [Offer(str(n), room, 1, 0, 1, 1) for n, room in enumerate(rooms)]
    seats = {str(n): Seat("zone", n) for n in range(len(rooms))}
    return place_stripes(Demand(most_slabs, 1), Layout(width, stripes), offers, seats)


def added_to(placement, number):
    given = placement.stripes_by_producer.items()
    return [int(name) for name, numbers in given for it in numbers if it == number]


@st.composite
def markets(draw):
    width = draw(st.integers(1, 4))
    rooms = draw(st.lists(st.integers(0, 5), min_size=1, max_size=14))
    stripes = []
    for _ in range(draw(st.integers(1, 5))):
        names = list(map(str, draw(st.permutations(range(len(rooms))))))
        standing, leaving = draw(st.integers(0, width)), draw(st.integers(0, 1))
        stripes.append(Stripe(tuple(names[:standing]), tuple(names[standing:][:leaving])))
    return rooms, width, stripes


@quickly
@given(markets(), st.integers(1, 20))
def test_no_stripe_has_two_slabs_on_a_producer_and_nothing_is_oversold(market, most_slabs):
    rooms, width, stripes = market
    placed = place(rooms, width, stripes, most_slabs)
    left = [room - placed.slabs_by_producer.get(str(n), 0) for n, room in enumerate(rooms)]
    assert min(left) >= 0
    assert placed.slabs <= most_slabs
    assert (placed.constraint is None) == (placed.slabs > 0)
    for number, stripe in enumerate(stripes):
        added = added_to(placed, number)
        holders = [*map(int, stripe.producers), *added]
        assert len(set(holders)) == len(holders)
        assert len(stripe.standing) + len(added) <= width
        assert stripe.producers or len(added) in (0, width)
        if stripe.producers and len(stripe.standing) + len(added) < width <= most_slabs / 5:
            assert not any(room for n, room in enumerate(left) if n not in holders)


@quickly
@given(st.lists(st.integers(0, 3), max_size=6), st.integers(2, 3))
def test_as_many_stripes_are_placed_as_fit_in_any_way(rooms, width):
    def fits(count):
        choices = combinations_with_replacement(combinations(range(len(rooms)), width), count)
        loads = (Counter(n for stripe in choice for n in stripe) for choice in choices)
        return any(all(load[n] <= rooms[n] for n in load) for load in loads)

    placed = place(rooms, width, [Stripe()] * 3)
    count = max(filter(fits, range(4)))
    assert [len(added_to(placed, n)) for n in range(3)] == [width] * count + [0] * (3 - count)


@quickly
@given(st.lists(st.integers(3, 9), min_size=4, max_size=30), st.integers(1, 4))
def test_each_stripe_takes_the_least_loaded_of_one_group(rooms, width):
    placed, size = place(rooms, width, [Stripe()] * 3), width + 2
    [group] = {int(name) // size for name in placed.slabs_by_producer}
    members = range(len(rooms))[group * size :][:size]
    for number in range(3):
        most_room = sorted((rooms[n] for n in members), reverse=True)[:width]
        assert sorted((rooms[n] for n in added_to(placed, number)), reverse=True) == most_room
        rooms = [room - (n in added_to(placed, number)) for n, room in enumerate(rooms)]


def test_a_lease_fills_its_own_group_then_another_and_straddles_last():
    rooms = [1, 1, 1, 0, 9, 1, 0, 0]
    placed = place(rooms, 2, [Stripe(("2", "3")), *[Stripe()] * 3])
    assert [sorted(added_to(placed, n)) for n in (1, 2, 3)] == [[0, 1], [4, 5], [2, 4]]
    assert placed.straddling_stripes == 1


def test_a_group_is_given_up_where_it_would_strand_room():
    assert place([1, 1, 0, 0, 2], 2, [Stripe()] * 2).slabs == 4


def test_the_weakest_stripe_gets_the_last_slab():
    placed = place([0, 0, 1], 3, [Stripe(("0", "1")), Stripe(("0",))])
    assert placed.stripes_by_producer == {"2": [1]}


def test_a_lost_slab_is_replaced_before_one_under_notice():
    stripes = [Stripe(("0",), leaving=("1",)), Stripe(("0",))]
    assert place([0, 0, 1], 2, stripes).stripes_by_producer == {"2": [1]}


@pytest.mark.parametrize("holder", [1, 2])
def test_a_stripe_with_a_choice_leaves_the_last_slab_to_one_without(holder):
    placed = place([0, 1, 1], 2, [Stripe(("0",)), Stripe((str(holder),))])
    assert [added_to(placed, number) for number in (0, 1)] == [[holder], [3 - holder]]
    assert placed.is_complete


def exact_loss(stripes, data_splits, share):
    names = sorted(set().union(*stripes))
    total = 0
    for fates in product([False, True], repeat=len(names)):
        alive = {name for name, fails in zip(names, fates, strict=True) if not fails}
        if any(len(alive & stripe) < data_splits for stripe in stripes):
            total += (1 - share) ** len(alive) * share ** (len(names) - len(alive))
    return total


@quickly
@given(
    st.lists(st.sets(st.sampled_from("abcdefg"), min_size=1), min_size=1, max_size=4),
    st.integers(1, 3),
    st.sampled_from([0, 0.0001, 0.01, 0.5, 1]),
)
def test_a_quoted_chance_is_never_too_low_and_is_exact_without_overlaps(stripes, data, share):
    quoted, exact = loss_probability(stripes, data, share), exact_loss(stripes, data, share)
    assert exact * (1 - 1e-6) <= quoted <= min(len(stripes) * exact * (1 + 1e-6), 1)
    if all(one == other or not one & other for one, other in combinations(stripes, 2)):
        assert quoted == pytest.approx(exact, rel=1e-6, abs=0)
