//! Memory straight from the kernel: zeroed, resident only once written, and returned on drop.

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use memtrade_wire::SLAB_BYTES;

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Mapping {
    base: NonNull<u8>,
    mapped_bytes: usize,
    /// The part in use, which may start later for alignment.
    start: usize,
    length: usize,
}

// SAFETY: a mapping owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Mapping {}
// SAFETY: as above; a shared reference only reads.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn buffer(length: usize) -> io::Result<Self> {
        let buffer = Self::aligned(length, 1)?;
        buffer.advise(libc::MADV_NOHUGEPAGE);
        Ok(buffer)
    }

    /// Huge pages make filling a slab and freeing it many times cheaper.
    pub fn slab() -> io::Result<Self> {
        let slab = Self::aligned(SLAB_BYTES as usize, HUGE_PAGE_BYTES)?;
        slab.advise(libc::MADV_HUGEPAGE);
        Ok(slab)
    }

    fn aligned(length: usize, alignment: usize) -> io::Result<Self> {
        let mapped_bytes = length + alignment - 1;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), mapped_bytes, access, flags, -1, 0) };
        let base = NonNull::new(address.cast::<u8>())
            .filter(|_| address != libc::MAP_FAILED)
            .ok_or_else(io::Error::last_os_error)?;
        let start = address.addr().next_multiple_of(alignment) - address.addr();
        let mapping = Self { base, mapped_bytes, start, length };
        mapping.advise(libc::MADV_DONTDUMP);
        Ok(mapping)
    }

    /// Returns the pages of an unlocked mapping to the kernel. They then read as zeros.
    pub fn discard(&mut self) {
        // SAFETY: the range is ours, and `&mut self` means that nobody is reading it.
        unsafe { libc::madvise(self.as_mut_ptr().cast(), self.length, libc::MADV_DONTNEED) };
    }

    fn advise(&self, hint: libc::c_int) {
        // SAFETY: the range is ours, and no hint given here changes its contents.
        unsafe { libc::madvise(self.as_ptr().cast_mut().cast(), self.length, hint) };
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `start + length` lies within the mapping, which lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().add(self.start), self.length) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.base.as_ptr().add(self.start), self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` gave, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.mapped_bytes) };
    }
}
