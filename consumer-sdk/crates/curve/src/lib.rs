//! Estimates which share of reads would miss at each size of an LRU cache, in bounded memory.
//!
//! The method is fixed-size SHARDS with its adjustment (Waldspurger et al., FAST 2015): follow only
//! the keys whose hash is under a threshold, and scale what they show. Time is passed in, so a
//! trace and a live cache run the same code.

mod estimator;
mod sample;
mod stack;
mod tally;

pub use estimator::{Estimator, Outcome};
pub use sample::{MAX_SAMPLED_KEYS, Value};
pub use tally::Curve;
