//! A private cache whose values live, sealed, in leased slabs.
//!
//! The keys, the index and the allocator stay in this process. So a read is one round trip,
//! eviction costs no traffic, and a producer sees nothing but bytes at offsets.

mod at_once;
mod cache;
mod eviction;
mod fetch;
mod flights;
mod free_list;
mod history;
mod index;
mod keeper;
mod keys;
pub mod keyspace;
mod near;
mod policy;
mod positions;
mod replay;
mod space;
mod stats;
mod store;

pub use cache::{Cache, CacheError, Key, MAX_KEY_BYTES, MAX_VALUE_BYTES, Options};
pub use fetch::Values;
pub use policy::Policy;
pub use replay::Replay;
pub use stats::{Counts, Stats, Weights};
