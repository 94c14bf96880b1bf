//! Owning a device and proving that it is shared. A plain file stands in for it.

mod support;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use memtrade_mapped::{host, route};
use memtrade_tier::{Batch, Fabric, FabricKind, Host};
use memtrade_wire::frame::Extent;
use rustix::fs::{FlockOperation, flock};
use support::{Grant, device_file, fabric, fault, read, write};

fn dax(path: &Path) -> Fabric {
    fabric(FabricKind::Dax, Some(path))
}

/// Opens a producer whose file lock cannot be seen, as on another machine.
fn distant_host(path: &Path) -> Arc<dyn Host> {
    let host = host(&dax(path)).unwrap();
    for entry in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        if fs::read_link(entry.path()).is_ok_and(|target| target == path) {
            let number = entry.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: only this test has the file open, and it keeps it so.
            let file = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
            flock(file, FlockOperation::Unlock).unwrap();
        }
    }
    host
}

#[test]
fn a_device_gives_as_many_slabs_as_fit_and_touches_none() {
    let file = device_file(2);
    let host = host(&dax(file.path())).unwrap();
    let grant = Grant::new(&host, &dax(file.path()));
    let [first, _second] = [0, 1].map(|id| grant.tenant.provide(id).unwrap());
    assert_eq!(host.capacity_slabs(), Some(2));
    assert!(!first.is_ram() && first.start().addr().get().is_multiple_of(2 << 20));
    assert!(fault(grant.tenant.provide(2)).contains("no free slab"));
    drop(first);
    let _third = grant.tenant.provide(2).unwrap();
    grant.lane(&[1, 2]);
    assert!(file.as_file().metadata().unwrap().blocks() * 512 <= 2 << 20);
}

#[test]
fn a_consumer_on_a_copy_of_the_device_finds_out_and_writes_nothing() {
    let (real, copy) = (device_file(1), device_file(1));
    let host = host(&dax(real.path())).unwrap();
    let mut header = vec![0; 2 << 20];
    real.as_file().read_exact_at(&mut header, 0).unwrap();
    copy.as_file().write_all_at(&header, 0).unwrap();
    let grant = Grant::new(&host, &dax(copy.path()));
    assert!(fault(grant.route.open_lane(&mut grant.call(), 64)).contains("is not coherent"));
    assert!(fs::read(copy.path()).unwrap().starts_with(&header));
}

#[test]
fn a_second_producer_is_refused_by_the_lock_or_else_by_the_pulse() {
    let files = [device_file(1), device_file(1)];
    let first = [host(&dax(files[0].path())).unwrap(), distant_host(files[1].path())];
    // Another machine has another boot id.
    files[1].as_file().write_all_at(&[1; 8], 3 * 64).unwrap();
    for (first, file) in first.iter().zip(&files) {
        let grant = Grant::new(first, &dax(file.path()));
        let _memory = grant.tenant.provide(0).unwrap();
        assert!(fault(host(&dax(file.path()))).contains("in use by another producer"));
        assert!(write(&mut *grant.lane(&[0]), 0, 0, b"undisturbed"));
    }
}

#[test]
fn a_producer_that_was_replaced_stands_back_and_its_lanes_fail() {
    let file = device_file(1);
    let old = distant_host(file.path());
    let old_grant = Grant::new(&old, &dax(file.path()));
    let (old_memory, mut old_lane) = (old_grant.tenant.provide(0).unwrap(), old_grant.lane(&[0]));
    // With another owner in the header its pulse stops, as if it had been frozen.
    file.as_file().write_all_at(&[2; 8], 64).unwrap();
    let new = (0..3).find_map(|_| host(&dax(file.path())).ok()).unwrap();
    let grant = Grant::new(&new, &dax(file.path()));
    let (_memory, mut lane) = (grant.tenant.provide(0).unwrap(), grant.lane(&[0]));
    assert!(write(&mut *lane, 0, 0, b"new"));

    let extents = &[Extent { slab_id: 0, offset: 0, length: 3 }];
    assert!(old_lane.start(Batch { extents, data: Some(b"old") }).is_err());
    drop(old_memory);
    assert!(fault(old_grant.tenant.provide(1)).contains("in use by another producer"));
    assert_eq!(old.capacity_slabs(), Some(0));
    assert_eq!(read(&mut *lane, 0, 0, 3).unwrap(), b"new");
}

#[test]
fn what_is_not_a_usable_device_is_refused_and_left_alone() {
    let (small, used, directory) = (device_file(0), device_file(1), tempfile::tempdir().unwrap());
    used.as_file().write_all_at(b"precious", 5000).unwrap();
    for (path, expected) in [
        (small.path(), "has 2 MiB; give it 66 MiB"),
        (used.path(), "holds other data"),
        (directory.path(), "is not a DAX device"),
        (&directory.path().join("dax0.0"), "No such file"),
    ] {
        assert!(fault(host(&dax(path))).contains(expected), "{expected}");
        assert!(fault(route(&dax(path))).contains(expected), "{expected}");
    }
    assert_eq!(fs::read(used.path()).unwrap()[..5000], [0; 5000]);
}
