//! The page store uses lanes while the machine has no memory to give.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use memtrade_tier::{Batch, FabricKind};
use memtrade_wire::frame::{Extent, MAX_COUNT, MAX_DATA_BYTES, Outcome};
use support::{Grant, device_file, fabric};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises hold for it too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_largest_batches_allocate_nothing_even_when_their_slab_goes() {
    let (file, data) = (device_file(1), vec![1; MAX_DATA_BYTES]);
    let length = (MAX_DATA_BYTES / MAX_COUNT) as u32;
    let extents = &[Extent { slab_id: 0, offset: 0, length }; MAX_COUNT];
    for fabric in [fabric(FabricKind::Host, None), fabric(FabricKind::Dax, Some(file.path()))] {
        let grant = Grant::new(&memtrade_mapped::host(&fabric).unwrap(), &fabric);
        let (mut memory, mut lane) = (grant.tenant.provide(0).ok(), grant.lane(&[0]));
        for outcome in [Outcome::Ok, Outcome::Gone] {
            let before = ALLOCATIONS.get();
            for data in [Some(&data[..]), None] {
                lane.start(Batch { extents, data }).unwrap();
                assert_eq!(lane.results().0, [outcome; MAX_COUNT]);
            }
            assert_eq!(ALLOCATIONS.get(), before);
            drop(memory.take());
        }
    }
}
