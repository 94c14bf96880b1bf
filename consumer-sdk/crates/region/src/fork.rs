//! A forked child does not get a region's pages, but it does get pointers to them. Their addresses
//! are taken up at once in the child, so that those pointers never lead to some later allocation.

use std::iter::successors;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// The list takes no lock, since a fork can come at any moment. Slots are reused, never freed.
static SLOTS: AtomicPtr<Slot> = AtomicPtr::new(null_mut());

#[derive(Default)]
struct Slot {
    start: AtomicUsize,
    /// Zero while there is nothing to hold.
    length: AtomicUsize,
    is_free: AtomicBool,
    next: AtomicPtr<Slot>,
}

pub struct Placeholder(&'static Slot);

impl Placeholder {
    pub fn new(addresses: Range<usize>) -> Self {
        let slot = slots().find(|slot| slot.is_free.swap(false, SeqCst)).unwrap_or_else(add_slot);
        slot.start.store(addresses.start, SeqCst);
        slot.length.store(addresses.len(), SeqCst);
        Self(slot)
    }

    /// Comes before the addresses are given up.
    pub fn withdraw(&self) {
        self.0.length.store(0, SeqCst);
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        self.withdraw();
        self.0.is_free.store(true, SeqCst);
    }
}

fn slots() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: a link is null or leads to a leaked slot.
    let follow = |link: &AtomicPtr<Slot>| unsafe { link.load(SeqCst).as_ref() };
    successors(follow(&SLOTS), move |slot| follow(&slot.next))
}

fn add_slot() -> &'static Slot {
    let slot: &'static Slot = Box::leak(Box::default());
    loop {
        let (first, new) = (SLOTS.load(SeqCst), std::ptr::from_ref(slot).cast_mut());
        if first.is_null() {
            // SAFETY: the handler reads atomics and makes system calls, which is allowed between
            // fork and exec. If a race registers it twice, its second run changes nothing.
            unsafe { libc::pthread_atfork(None, None, Some(hold_addresses)) };
        }
        slot.next.store(first, SeqCst);
        if SLOTS.compare_exchange(first, new, SeqCst, SeqCst).is_ok() {
            return slot;
        }
    }
}

extern "C" fn hold_addresses() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    for slot in slots() {
        let (length, start) = (slot.length.load(SeqCst), slot.start.load(SeqCst));
        if length > 0 {
            // SAFETY: with these flags, nothing that is mapped is replaced.
            unsafe { libc::mmap(start as *mut _, length, libc::PROT_NONE, flags, -1, 0) };
        }
    }
}
