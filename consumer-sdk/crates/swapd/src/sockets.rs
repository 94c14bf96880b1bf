//! Unix sockets that only their owner can use, and that do not outlast the server.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::system::checked;

const OWNER_ONLY_UMASK: libc::mode_t = 0o177;

/// Removes its file when dropped.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// Changes the umask for a moment, so it must be called before any thread starts.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile), String> {
    claim(path).map_err(|error| {
        format!("cannot listen on {} ({error}); choose another --socket", path.display())
    })
}

fn claim(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    // Or two servers could both find a socket stale, and the second remove the first's new one.
    let _turn = path.parent().and_then(lock_directory);
    remove_if_stale(path)?;
    // SAFETY: umask takes and returns a plain number.
    let umask = unsafe { libc::umask(OWNER_ONLY_UMASK) };
    let listener = UnixListener::bind(path);
    // SAFETY: as above.
    unsafe { libc::umask(umask) };
    Ok((listener?, SocketFile { path: path.into(), inode: fs::symlink_metadata(path)?.ino() }))
}

/// Gives up after a second: the holder may be the command that is waiting for this server.
fn lock_directory(path: &Path) -> Option<File> {
    let directory = File::open(path).ok()?;
    for _ in 0..100 {
        // SAFETY: the descriptor is open.
        if checked(unsafe { libc::flock(directory.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) })
            .is_ok()
        {
            return Some(directory);
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    None
}

fn remove_if_stale(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(found) if found.file_type().is_socket() => {}
        Ok(_) => return Err(io::Error::other("it exists and is not a socket")),
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    probe.set_nonblocking(true)?;
    match probe.connect(&SockAddr::unix(path)?) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Err(io::Error::other("another server is listening there")),
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
