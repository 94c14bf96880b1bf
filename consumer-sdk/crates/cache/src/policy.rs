//! The eviction policies that a cache can be opened with.

use std::str::FromStr;

use serde::Serialize;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Follows whichever of `Lru` and `Lfu` has lately caused fewer misses.
    #[default]
    Adaptive,
    Lru,
    Lfu,
    Fifo,
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "adaptive" => Ok(Self::Adaptive),
            "lru" => Ok(Self::Lru),
            "lfu" => Ok(Self::Lfu),
            "fifo" => Ok(Self::Fifo),
            _ => Err(format!("policy is adaptive, lru, lfu or fifo, not {name:?}")),
        }
    }
}
