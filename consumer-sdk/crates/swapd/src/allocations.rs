//! Counts allocations on the I/O path, where there must be none: a swap server that asks for memory
//! can end up waiting for its own writes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
}

pub fn count_during<T>(work: impl FnOnce() -> T) -> T {
    IS_COUNTED.set(true);
    let outcome = work();
    IS_COUNTED.set(false);
    outcome
}

pub fn counted() -> u64 {
    COUNT.load(Relaxed)
}

struct Counting;

fn note() {
    if IS_COUNTED.get() {
        COUNT.fetch_add(1, Relaxed);
    }
}

// SAFETY: every call goes unchanged to the system's allocator, and `note` allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        unsafe { System.realloc(block, layout, new_size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn every_way_to_allocate_is_counted_and_only_on_the_io_path() {
        let mut grown = black_box(vec![1_u8]);
        count_during(|| {
            black_box(Box::new(1));
            black_box(vec![0_u8; 100]);
            black_box(&mut grown).reserve(100);
        });
        black_box(Box::new(1));
        assert_eq!(counted(), 3);
    }
}
