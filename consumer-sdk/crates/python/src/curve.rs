//! `_core.TraceEstimator`, and curves as Python sees them.

use std::time::Duration;

use memtrade_curve::{Curve, Estimator, Outcome, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments;

/// A live cache's estimator, fed from a trace. A trace has no clock, so nothing ages.
#[pyclass(module = "memtrade._core")]
pub struct TraceEstimator {
    estimator: Estimator,
    value: Value,
}

#[pymethods]
impl TraceEstimator {
    #[new]
    #[pyo3(signature = (*, seed, value_bytes))]
    fn new(seed: u64, value_bytes: u32) -> Self {
        let mut estimator = Estimator::new(seed, Duration::MAX);
        estimator.follow_lease(u64::MAX);
        Self { estimator, value: Value { bytes: value_bytes, expires_at_ms: u64::MAX } }
    }

    /// Reads each key, which is stored if it was missing.
    #[pyo3(signature = (keys, /))]
    fn replay(&mut self, keys: &Bound<'_, PyAny>) -> PyResult<()> {
        let value = Some(self.value);
        for key in keys.try_iter()? {
            self.estimator.read(arguments::key(&key?)?.bytes, Outcome::Unknown, || (0, value));
        }
        Ok(())
    }

    fn curve<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_fields(py, self.estimator.curve())
    }
}

pub fn to_fields(py: Python<'_>, curve: Curve) -> PyResult<Bound<'_, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("sizes_bytes", PyTuple::new(py, curve.sizes_bytes)?)?;
    fields.set_item("miss_ratios", PyTuple::new(py, curve.miss_ratios)?)?;
    fields.set_item("requests_per_second", curve.requests_per_second)?;
    fields.set_item("sample_rate", curve.sample_rate)?;
    fields.set_item("sampled_keys", curve.sampled_keys)?;
    fields.set_item("sampled_reads", curve.sampled_reads)?;
    Ok(fields)
}
