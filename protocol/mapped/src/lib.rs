//! Slabs in memory that producer and consumer both map. A read is a copy and a check.
//!
//! [`memfd`] shares RAM between the processes of one host. Its consumers use a [`lane`], and learn
//! from a [`stamp`] whether a slab is still theirs.

mod lane;
mod memfd;
mod stamp;
mod talk;
mod window;

use std::io;
use std::sync::Arc;

use memtrade_tier::{Fabric, FabricKind, Host, Route};

/// The producer's half. An error says why this machine cannot serve the fabric, and the remedy.
pub fn host(fabric: &Fabric) -> io::Result<Arc<dyn Host>> {
    match fabric.kind {
        FabricKind::Host => Ok(Arc::new(memfd::MemfdHost::open(fabric.device.as_deref())?)),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// The consumer's half, for one grant.
pub fn route(fabric: &Fabric) -> io::Result<Box<dyn Route>> {
    match fabric.kind {
        FabricKind::Host => Ok(Box::new(memfd::MemfdRoute::new(fabric.device.as_deref()))),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
