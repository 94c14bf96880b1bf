//! The RDMA tier: one-sided reads and writes of slabs over reliable connections.
//!
//! libibverbs is loaded at first use, so that one build also runs on machines without it.

mod abi;
mod completions;
mod consumer;
mod device;
mod fork;
mod handle;
mod library;
mod memory;
mod messages;
mod path;
mod plan;
mod producer;
mod queue_pair;

use std::io;
use std::sync::Arc;

use memtrade_tier::{Fabric, Host, Route};

/// The producer's half. An error says why this machine cannot serve the fabric, and the remedy.
pub fn host(fabric: &Fabric) -> io::Result<Arc<dyn Host>> {
    Ok(Arc::new(producer::VerbsHost::open(fabric)?))
}

/// The consumer's half, for one grant.
pub fn route(fabric: &Fabric) -> io::Result<Box<dyn Route>> {
    Ok(Box::new(consumer::VerbsRoute::open(fabric)?))
}
