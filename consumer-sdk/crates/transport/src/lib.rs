//! Moves sealed bytes to and from leased slabs.
//!
//! A [`Pool`] follows a lease and keeps one [`Link`] per grant. Reads run on the caller's thread;
//! writes queue in the link and leave in batches from its own.

mod bell;
mod connection;
mod link;
mod outbox;
mod pool;
mod read;
mod seal;
mod streak;
mod writer;

pub use bell::Bell;
pub use connection::{Endpoint, TransportError};
pub use link::{Link, Traffic};
pub use outbox::{PIECE_BYTES, Write};
pub use pool::{Pool, Slab};
pub use read::{Read, read_all, read_raw};
pub use seal::{Protection, Sealer};
