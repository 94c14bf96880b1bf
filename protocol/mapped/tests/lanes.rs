//! What holds for every kind of mapping. A plain file stands in for a device.

mod support;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

use memtrade_tier::{Batch, FabricKind};
use memtrade_wire::SLAB_BYTES;
use memtrade_wire::frame::{Extent, Outcome};
use proptest::collection::vec;
use proptest::prelude::*;
use support::{Grant, device_file, fabric, read, write};

fn on_each_kind(check: impl Fn(&Grant, &Grant)) {
    let file = device_file(3);
    for fabric in [fabric(FabricKind::Host, None), fabric(FabricKind::Dax, Some(file.path()))] {
        let host = memtrade_mapped::host(&fabric).unwrap();
        check(&Grant::new(&host, &fabric), &Grant::new(&host, &fabric));
    }
}

#[test]
fn both_ends_see_the_same_bytes_up_to_the_last() {
    on_each_kind(|grant, _| {
        let memory = grant.tenant.provide(7).unwrap();
        let lane = &mut *grant.lane(&[7]);
        assert!(write(lane, 7, SLAB_BYTES - 2, b"ab"));
        // SAFETY: the byte is within the slab.
        assert_eq!(unsafe { memory.start().add(SLAB_BYTES as usize - 1).replace(b'c') }, b'b');
        assert_eq!(read(lane, 7, SLAB_BYTES - 2, 2).unwrap(), b"ac");
        assert!(!write(lane, 7, SLAB_BYTES - 1, b"ab"));
        assert_eq!(lane.results().0, [Outcome::OutOfBounds]);
    });
}

#[test]
fn a_grant_enters_only_the_slabs_that_it_has() {
    on_each_kind(|grant, other| {
        let _theirs = other.tenant.provide(1).unwrap();
        drop(grant.tenant.provide(2).unwrap());
        let mut lane = grant.lane(&[]);
        for slab_id in [1, 2] {
            assert!(!lane.enter(slab_id, &mut grant.call()).unwrap());
            assert!(!lane.has_entered(slab_id));
        }
    });
}

#[test]
fn a_former_holder_neither_reads_nor_spoils_the_next_ones_data() {
    on_each_kind(|grant, next| {
        let memory = grant.tenant.provide(0).unwrap();
        let (mut reader, mut writer) = (grant.lane(&[0]), grant.lane(&[0]));
        drop(memory);
        let _all = [0, 1, 2].map(|id| next.tenant.provide(id).unwrap());
        let lane = &mut *next.lane(&[0, 1, 2]);
        (0..3).for_each(|id| assert!(write(lane, id, 0, b"next")));
        assert_eq!(read(&mut *reader, 0, 0, 4), None);
        assert!(!write(&mut *writer, 0, 0, b"late"));
        assert!(!reader.has_entered(0) && !writer.has_entered(0));
        (0..3).for_each(|id| assert_eq!(read(lane, id, 0, 4).unwrap(), b"next"));
    });
}

#[test]
fn revocation_in_mid_read_gives_the_data_or_nothing() {
    let data = vec![0xA5; 1 << 20];
    on_each_kind(|grant, _| {
        for slab_id in 0..20 {
            let memory = grant.tenant.provide(slab_id).unwrap();
            let (start, mut lane) = (memory.start(), grant.lane(&[slab_id]));
            assert!(write(&mut *lane, slab_id, 0, &data));
            let (reads, is_ram) = (AtomicU32::new(0), memory.is_ram());
            let was_wrong = AtomicBool::new(false);
            thread::scope(|scope| {
                let reader = scope.spawn(|| {
                    let extents = &[Extent { slab_id, offset: 0, length: data.len() as u32 }];
                    while lane.has_entered(slab_id) {
                        lane.start(Batch { extents, data: None }).unwrap();
                        let last = lane.results().1.last();
                        was_wrong.fetch_or(last.is_some_and(|&it| it != 0xA5), SeqCst);
                        reads.fetch_add(1, SeqCst);
                    }
                });
                while reads.load(SeqCst) < 2 && !reader.is_finished() {
                    thread::yield_now();
                }
                drop(memory);
                if !is_ram {
                    // SAFETY: the device is still mapped. This is what a next holder would do.
                    unsafe { start.add(data.len() - 1).write_volatile(0) };
                }
            });
            assert!(!was_wrong.into_inner());
        }
    });
}

/// Near either end of one of three slabs, so that extents often overlap.
fn extent() -> impl Strategy<Value = Extent> {
    let offset = prop_oneof![0..64_u32, SLAB_BYTES - 128..SLAB_BYTES - 64];
    (0..3_u32, offset, 0..=65_u32).prop_map(|(slab_id, offset, length)| Extent {
        slab_id,
        offset,
        length,
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn batches_agree_with_a_model(
        steps in vec((vec(extent(), 1..8), any::<Option<u8>>(), 0..40_usize), 1..60),
    ) {
        on_each_kind(|grant, _| {
            let mut slabs = [0, 1, 2].map(|id| grant.tenant.provide(id).ok());
            let (mut lane, mut model) = (grant.lane(&[0, 1, 2]), HashMap::new());
            for (extents, seed, revoked) in &steps {
                slabs.get_mut(*revoked).map(Option::take);
                let is_held = |id: u32| slabs[id as usize].is_some();
                let places: Vec<_> = (extents.iter())
                    .flat_map(|it| (it.offset..it.offset + it.length).map(|at| (it.slab_id, at)))
                    .collect();
                let data: Option<Vec<u8>> =
                    seed.map(|seed| (0..places.len()).map(|at| seed ^ at as u8).collect());
                lane.start(Batch { extents, data: data.as_deref() }).unwrap();
                model.extend(places.iter().copied().zip(data.iter().flatten().copied()));
                let expected: Vec<u8> = (places.iter())
                    .filter(|place| data.is_none() && is_held(place.0))
                    .map(|place| model.get(place).copied().unwrap_or(0))
                    .collect();
                let outcomes: Vec<_> = (extents.iter())
                    .map(|it| if is_held(it.slab_id) { Outcome::Ok } else { Outcome::Gone })
                    .collect();
                assert_eq!(lane.results(), (&outcomes[..], &expected[..]));
            }
        });
    }

    #[test]
    fn a_question_that_makes_no_sense_is_an_error(question in vec(any::<u8>(), 0..64)) {
        on_each_kind(|grant, _| assert!(grant.call().0.answer(&question).is_err()));
    }
}
