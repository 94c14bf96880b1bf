//! Makes this process the first to go, and measures it.

use std::fs;

/// Every step is best effort: a sandbox may forbid any of them.
pub fn prepare() {
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // SAFETY: these calls take plain integers, and pointers to a local that outlives them.
    unsafe {
        // The end of stdin also stops us, but only if we are running to notice it.
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        // Ctrl-C reaches the whole process group; the agent decides when we stop.
        libc::signal(libc::SIGINT, libc::SIG_IGN);
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // A core file would hold the grants' secrets.
        libc::setrlimit(libc::RLIMIT_CORE, &limit);
        for resource in [libc::RLIMIT_MEMLOCK, libc::RLIMIT_NOFILE] {
            if libc::getrlimit(resource, &mut limit) == 0 {
                limit.rlim_cur = limit.rlim_max;
                libc::setrlimit(resource, &limit);
            }
        }
    }
}

/// The anonymous memory that we occupy, nearly all of it slabs.
pub fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    crate::pressure::counter(&status, "RssAnon:").unwrap_or(0) << 10
}
