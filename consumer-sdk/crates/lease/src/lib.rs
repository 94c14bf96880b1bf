//! Keeps one lease alive from threads of its own, so that no caller's pause can let it lapse.

mod access;
mod broker;
mod model;
mod upkeep;

pub use access::Access;
pub use broker::{Broker, LeaseError};
pub use model::{Failure, FailureReason, Grant, GrantSlabs, Latency, Lease, LeaseState, Report};
pub use upkeep::{Standing, Upkeep};
