//! TCP reaches the same bytes as a fast tier, and stands in for it.
//!
//! Here the link is told that its tier has failed. tests/tiers takes a device away.

use std::io;
use std::time::Instant;

use super::consumer::{Consumer, GRANT, lease, run_on};
use super::load::during;
use super::producer::Producer;
use super::{PATIENCE, Tier, extent, pattern, wait_until};
use crate::Channel;

fn suspend_tier(consumer: &Consumer) {
    consumer.link.fast_tier.as_ref().unwrap().suspend(&io::Error::other("a cable is out"));
}

pub fn tcp_takes_over_and_hands_back(tier: &Tier) {
    let (mut producer, consumer) = lease(tier, &[0]);
    let places = [0, 1, 2].map(|index| extent(0, index * 5000, 5000));
    let values = [0, 1, 2].map(|seed| pattern(seed, 5000));
    consumer.write(places[0], &values[0]);
    consumer.assert_tier_carried_all(&mut producer);

    // Again, if a stall lets the tier come back too soon.
    wait_until("TCP to carry a read and a write", || {
        let direct_batches = consumer.batches().0;
        suspend_tier(&consumer);
        consumer.assert_holds(places[0], &values[0]);
        consumer.write(places[1], &values[1]);
        let is_explained = consumer.link.tier_trouble().is_some_and(|it| it.contains("a cable"));
        is_explained && consumer.link.tier() == "tcp" && consumer.batches().0 == direct_batches
    });
    assert!(producer.served_bytes() >= 10_000);

    consumer.assert_tier_recovers(places[2], &values[2]);
    let served_bytes = producer.served_bytes();
    consumer.assert_holds(places[1], &values[1]);
    assert_eq!((producer.served_bytes(), consumer.link.tier_trouble()), (served_bytes, None));
}

pub fn no_write_is_lost_while_tiers_change(tier: &Tier) {
    let (_producer, consumer) = lease(tier, &[0]);
    let (place, mut turn) = (extent(0, 0, 4096), 0);
    let overwrite = || {
        turn += 2;
        consumer.queue(place, &pattern(turn, 4096));
        consumer.write(place, &pattern(turn + 1, 4096));
        consumer.assert_holds(place, &pattern(turn + 1, 4096));
    };
    during(overwrite, || {
        wait_until("TCP to take over", || {
            suspend_tier(&consumer);
            consumer.batches().1 > 0
        });
        wait_until("the tier to work", || consumer.link.tier() == consumer.tier_name);
        let direct_batches = consumer.batches().0;
        wait_until("the tier to take over", || consumer.batches().0 > direct_batches + 10);
    });
}

pub fn a_channel_goes_on_while_slabs_are_prepared_in_steps(tier: &Tier) {
    let (_producer, consumer) = lease(tier, &[0, 1]);
    let (place, bytes) = (extent(1, 0, 1000), pattern(1, 1000));
    let mut first = Channel::open_over_tcp(&consumer.link).unwrap();
    assert_eq!([(); 2].map(|()| consumer.link.prepare_slabs(Instant::now())), [false, true]);
    assert!(run_on(&mut first, &[(place, Some(&bytes))])[0].is_some() && first.is_outdated());

    let mut second = consumer.open_channel();
    assert_eq!(run_on(&mut second, &[(place, None)]), [Some(bytes)]);
    assert_eq!((consumer.batches(), second.is_outdated()), ((1, 1), false));
}

pub fn a_producer_without_the_fabric_is_reached_by_tcp(tier: &Tier) {
    let mut producer = Producer::start(&None);
    let consumer = Consumer::start(tier, producer.grant(GRANT, &[0]), &[0], PATIENCE);
    wait_until("the link", || consumer.link.is_up());
    let (place, bytes) = (extent(0, 0, 1000), pattern(1, 1000));
    consumer.write(place, &bytes);
    consumer.assert_holds(place, &bytes);
    assert_eq!((consumer.link.tier(), consumer.batches()), ("tcp", (0, 2)));
    let trouble = consumer.link.tier_trouble().unwrap();
    assert!(trouble.contains("the grant has no fast tier"), "{trouble}");
}
