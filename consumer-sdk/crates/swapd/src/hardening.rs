//! What a process must do before it may be swap: it can never wait for memory to be swapped.

use std::ffi::CString;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use crate::system::checked;

const PR_SET_IO_FLUSHER: libc::c_int = 57;
const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;
/// Every stack is resident in full once memory is locked, and Rust's default is 2 MiB.
const STACK_BYTES: usize = 512 << 10;
const REMEDY: &str =
    "run it as root, outside a container or with CAP_SYS_RESOURCE and CAP_IPC_LOCK";

/// Call it before any thread starts: they inherit all of this.
pub fn prepare_for_swap() -> Result<(), String> {
    let refusal = |step: &str, error: io::Error| {
        format!("the server cannot {step} ({error}), so it is not safe as swap; {REMEDY}")
    };
    become_io_flusher().map_err(|error| {
        refusal("mark itself as an I/O flusher, which takes Linux 5.6 or later", error)
    })?;
    fs::write("/proc/self/oom_score_adj", "-1000")
        .map_err(|error| refusal("exempt itself from the OOM killer", error))?;
    lock_memory().map_err(|error| refusal("lock its memory", error))
}

/// `path` is a directory, or a file that is yet to be made.
pub fn refuse_spill_in_memory(path: &Path) -> Result<(), String> {
    match path.ancestors().find_map(|place| filesystem_of(place).ok()) {
        Some(TMPFS_MAGIC | RAMFS_MAGIC) => Err(format!(
            "{} is kept in memory (tmpfs), so swap cannot spill to it; name a directory on a disk",
            path.display()
        )),
        _ => Ok(()),
    }
}

fn filesystem_of(path: &Path) -> io::Result<u32> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut found = MaybeUninit::uninit();
    // SAFETY: the path ends in a zero byte, and a call that succeeds fills `found`.
    unsafe {
        checked(libc::statfs(path.as_ptr(), found.as_mut_ptr()))?;
        Ok(found.assume_init().f_type as u32)
    }
}

/// What the kernel allocates for this process then starts no I/O, which would come back to it.
fn become_io_flusher() -> io::Result<()> {
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: this operation takes only numbers.
    checked(unsafe { libc::prctl(PR_SET_IO_FLUSHER, on, unused, unused, unused) })
}

fn lock_memory() -> io::Result<()> {
    // Under a limit, locking could succeed now and make an allocation fail later.
    let unlimited = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the structure is initialised.
    checked(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &unlimited) })?;
    // SAFETY: no other thread exists that could be reading the environment.
    unsafe { std::env::set_var("RUST_MIN_STACK", STACK_BYTES.to_string()) };
    keep_one_heap();
    // SAFETY: it takes only flags.
    checked(unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) })
}

/// One arena for all threads, which keeps what it has been given.
fn keep_one_heap() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_TRIM_THRESHOLD, -1), (libc::M_MMAP_THRESHOLD, 1 << 20)]
    {
        // SAFETY: it takes only numbers, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Leaves 4 MiB of locked heap free, so that lease upkeep need not ask a thrashing kernel for more.
pub fn reserve_heap() {
    black_box([(); 16].map(|()| Vec::<u8>::with_capacity(256 << 10)));
}
