//! Keys, values and times as Python passes them.

use std::time::Duration;

use memtrade_cache::Key;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

/// Longer than any program runs, and short enough to add to a clock.
const LONGEST: Duration = Duration::from_secs(u32::MAX as u64);

pub fn key<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<Key<'a>> {
    if let Ok(text) = object.cast::<PyString>() {
        Ok(Key { bytes: text.to_str()?.as_bytes(), is_text: true })
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Ok(Key { bytes: bytes.as_bytes(), is_text: false })
    } else {
        let kind = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("a key is str or bytes, not {kind}")))
    }
}

/// Any other buffer is copied, since another thread could change it once the GIL is released.
pub fn value<'py>(object: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let object = match object.cast_into::<PyBytes>() {
        Ok(bytes) => return Ok(bytes),
        Err(error) => error.into_inner(),
    };
    if PyUntypedBuffer::get(&object).is_err() {
        let kind = object.get_type().name()?;
        let complaint = format!("a value is bytes or a buffer, not {kind}; encode it first");
        return Err(PyTypeError::new_err(complaint));
    }
    let view = pyo3::types::PyMemoryView::from(&object)?;
    Ok(view.call_method0("tobytes")?.cast_into()?)
}

pub fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds > 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).map_or(LONGEST, |length| length.min(LONGEST)))
    } else {
        Err(PyValueError::new_err(format!("{name} must be more than 0 seconds, not {seconds}")))
    }
}

pub fn optional_duration(name: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    seconds.map(|seconds| duration(name, seconds)).transpose()
}
