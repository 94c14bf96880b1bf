//! A forked child shares its parent's RDMA objects, so using or destroying them would harm the
//! parent. This tells the two apart without a system call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub struct Origin(u64);

impl Origin {
    pub fn here() -> Self {
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        extern "C" fn enter_child() {
            FORKS.fetch_add(1, SeqCst);
        }
        if !IS_WATCHING.load(SeqCst) {
            // SAFETY: the handler only changes an atomic, which is allowed after a fork. It does
            // no harm if a race registers it twice.
            unsafe { libc::pthread_atfork(None, None, Some(enter_child)) };
            IS_WATCHING.store(true, SeqCst);
        }
        Self(FORKS.load(SeqCst))
    }

    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_owns_only_what_it_made() {
        let (parents, mut status) = (Origin::here(), -1);
        // SAFETY: the child only reads atomics and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit((parents.is_here() || !Origin::here().is_here()).into()),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        assert!(parents.is_here());
    }
}
