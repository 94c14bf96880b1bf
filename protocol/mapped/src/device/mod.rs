//! The `dax` and `ivshmem` kinds: slabs carved from a device that both ends map whole.
//!
//! Nothing can take such a mapping away, so the ends must trust each other to follow the stamps.
//! A write is counted in its slab's stamp while it lasts, and a place gets no new holder until the
//! count is zero. No slab's bytes are ever touched here, not even to clear them.

mod consumer;
mod discovery;
mod layout;
mod ownership;
mod places;
mod producer;

use serde::{Deserialize, Serialize};

pub use consumer::DeviceRoute;
pub use discovery::Device;
pub use producer::DeviceHost;

use crate::stamp::Stamp;

#[derive(Serialize, Deserialize)]
enum Question {
    /// Answered with a [`Probe`].
    Probe,
    /// Whether this has appeared in the probe's cell.
    Echo(u64),
    /// Answered with an optional [`Placement`].
    Place(u32),
}

/// The producer has just written `value` to that cell.
#[derive(Serialize, Deserialize)]
struct Probe {
    cell: usize,
    value: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Placement {
    place: usize,
    slab_offset: usize,
    stamp: Stamp,
}
