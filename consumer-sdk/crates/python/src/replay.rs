//! `_core.count_hits`: a trace through the eviction code of a live cache.

use memtrade_cache::{MAX_KEY_BYTES, Replay};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments;

/// Reads each key from a cache of `entries` values, and stores it if it was missing.
#[pyfunction]
#[pyo3(signature = (keys, /, *, policy, entries, seed))]
pub fn count_hits(
    keys: &Bound<'_, PyAny>,
    policy: &str,
    entries: usize,
    seed: u64,
) -> PyResult<u64> {
    let mut cache = Replay::new(policy.parse().map_err(PyValueError::new_err)?, entries, seed);
    let mut hits = 0;
    for key in keys.try_iter()? {
        let key = key?;
        let key = arguments::key(&key)?.bytes;
        if key.len() > MAX_KEY_BYTES {
            return Err(PyValueError::new_err(format!("a key is over {MAX_KEY_BYTES} bytes")));
        }
        hits += u64::from(cache.read(key));
    }
    Ok(hits)
}
