//! Keeps one lease alive from threads of its own, so that no caller's pause can let it lapse.

mod broker;
mod model;
mod upkeep;

pub use broker::{Broker, LeaseError};
pub use model::{Failure, FailureReason, Grant, GrantSlabs, Latency, Lease, LeaseState, Report};
pub use upkeep::{Standing, Upkeep};
