use std::io;
use std::sync::Arc;

use memtrade_tier::{Fabric, Host, Route};

/// The producer's half. An error says why this machine cannot serve the fabric, and the remedy.
pub fn host(_fabric: &Fabric) -> io::Result<Arc<dyn Host>> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The consumer's half, for one grant.
pub fn route(_fabric: &Fabric) -> io::Result<Box<dyn Route>> {
    Err(io::ErrorKind::Unsupported.into())
}
