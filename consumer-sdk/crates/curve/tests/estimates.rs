use std::time::Duration;

use memtrade_curve::{Estimator, MAX_SAMPLED_KEYS, Outcome, Value};

const NEVER: u64 = u64::MAX;
const HALF_LIFE_MS: u64 = 1000;
const KIB: Value = Value { bytes: 1024, expires_at_ms: NEVER };

fn estimator() -> Estimator {
    Estimator::new(7, Duration::from_millis(HALF_LIFE_MS))
}

fn miss_ratio(estimator: &Estimator, size_bytes: u64) -> f64 {
    let curve = estimator.curve();
    let steps = curve.sizes_bytes.partition_point(|&size| size <= size_bytes);
    steps.checked_sub(1).map_or(1.0, |step| curve.miss_ratios[step])
}

fn replay(estimator: &mut Estimator, keys: impl Iterator<Item = u32>) {
    keys.for_each(|key| estimator.read(&key.to_le_bytes(), Outcome::Unknown, || (0, Some(KIB))));
}

fn miss(estimator: &mut Estimator, key: &[u8], now_ms: u64) {
    estimator.read(key, Outcome::Miss, || (now_ms, None));
}

#[test]
fn with_every_key_sampled_it_equals_an_lru_cache_that_also_deletes() {
    for capacity in [1, 8, 30, 64] {
        let (mut estimator, mut random) = (estimator(), fastrand::Rng::with_seed(capacity));
        let (mut cache, mut reads, mut misses) = (Vec::new(), 0.0, 0.0);
        for _ in 0..20_000 {
            let key = random.u32(..100);
            let was_held = cache.contains(&key);
            cache.retain(|&held| held != key);
            if random.u8(..5) == 0 {
                estimator.delete(&key.to_le_bytes());
                continue;
            }
            replay(&mut estimator, [key].into_iter());
            cache.insert(0, key);
            cache.truncate(capacity as usize);
            (reads, misses) = (reads + 1.0, misses + f64::from(!was_held));
        }
        assert_eq!(miss_ratio(&estimator, capacity * 1024), misses / reads);
    }
}

#[test]
fn depth_is_in_bytes() {
    let mut estimator = estimator();
    estimator.write(b"small", || KIB);
    estimator.write(b"large", || Value { bytes: 63 * 1024, ..KIB });
    miss(&mut estimator, b"small", 0);
    assert_eq!((miss_ratio(&estimator, 63 * 1024), miss_ratio(&estimator, 64 * 1024)), (1.0, 0.0));
}

#[test]
fn no_size_cures_a_key_that_is_absent_deleted_expired_or_cleared() {
    let mut estimator = estimator();
    estimator.write(b"cleared", || KIB);
    estimator.clear();
    estimator.write(b"deleted", || KIB);
    estimator.delete(b"deleted");
    estimator.write(b"expired", || Value { expires_at_ms: 5, ..KIB });
    for key in [&b"absent"[..], b"absent", b"deleted", b"expired", b"cleared"] {
        miss(&mut estimator, key, 5);
    }
    assert_eq!(miss_ratio(&estimator, NEVER), 1.0);
}

#[test]
fn a_refill_does_not_lengthen_the_ttl_that_a_larger_cache_would_have() {
    let mut estimator = estimator();
    for now_ms in (0..4000).step_by(40) {
        miss(&mut estimator, b"key", now_ms);
        estimator.write(b"key", || Value { expires_at_ms: now_ms + 60, ..KIB });
    }
    assert_eq!(miss_ratio(&estimator, NEVER), 0.5);
}

#[test]
fn a_key_that_is_not_refilled_keeps_needing_the_size_that_would_have_held_it() {
    let mut estimator = estimator();
    (0..10u8).for_each(|key| estimator.write(&[key], || KIB));
    (0..5).for_each(|_| miss(&mut estimator, &[0], 0));
    assert_eq!((miss_ratio(&estimator, 9 * 1024), miss_ratio(&estimator, 10 * 1024)), (1.0, 0.0));
}

#[test]
fn a_bounded_sample_finds_a_cliff_beside_a_hot_absent_key() {
    let mut estimator = estimator();
    (0..100_000u32).for_each(|key| estimator.write(&key.to_le_bytes(), || KIB));
    for key in 0..100_000u32 {
        miss(&mut estimator, b"absent", 0);
        miss(&mut estimator, &key.to_le_bytes(), 0);
        estimator.write(&key.to_le_bytes(), || KIB);
    }
    assert!(estimator.curve().sampled_keys <= MAX_SAMPLED_KEYS);
    assert!(miss_ratio(&estimator, 95_000 * 1024) > 0.98);
    assert!((miss_ratio(&estimator, 105_000 * 1024) - 0.5).abs() < 0.02);
}

#[test]
fn after_a_burst_the_curve_the_rate_and_the_sample_follow_a_small_workload() {
    let mut estimator = estimator();
    replay(&mut estimator, (0..200_000).chain(0..200_000));
    assert!(estimator.curve().sample_rate < 0.1);
    for tick in 1..=100 {
        replay(&mut estimator, 0..500);
        estimator.advance(tick * HALF_LIFE_MS / 4);
    }
    let curve = estimator.curve();
    assert_eq!(curve.sample_rate, 1.0);
    assert!((curve.requests_per_second - 2000.0).abs() < 1.0);
    assert!(miss_ratio(&estimator, 490 * 1024) > 0.99);
    assert!(miss_ratio(&estimator, 510 * 1024) < 0.01);
}
