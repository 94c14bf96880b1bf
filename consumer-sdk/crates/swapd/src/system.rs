//! What the modules that call the kernel directly have in common.

use std::io;

pub fn checked(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
