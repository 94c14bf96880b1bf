//! Keeps memory on one NUMA node.

use std::io;
use std::ptr::NonNull;

use libc::c_ulong;

const WORD_BITS: usize = c_ulong::BITS as usize;
const MOVE_WHAT_IS_THERE: c_ulong = 1 << 1;

pub fn bind(start: NonNull<u8>, length: usize, node: u16) -> io::Result<()> {
    let (word, bit) = (usize::from(node) / WORD_BITS, usize::from(node) % WORD_BITS);
    let mut nodes: Vec<c_ulong> = vec![0; word + 1];
    nodes[word] = 1 << bit;
    // The kernel reads one bit fewer than it is told.
    let bits = nodes.len() * WORD_BITS + 1;
    let mode = libc::MPOL_BIND as c_ulong;
    // SAFETY: `nodes` has that many bits, and a policy does not change the range's contents.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            length,
            mode,
            nodes.as_ptr(),
            bits,
            MOVE_WHAT_IS_THERE,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
