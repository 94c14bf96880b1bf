//! The core's exceptions. The Python layer turns them into the public ones.

use memtrade_cache::CacheError;
use memtrade_lease::LeaseError;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(memtrade._core, Refused, PyException);
create_exception!(memtrade._core, Unreachable, PyException);
create_exception!(memtrade._core, RateLimited, Unreachable);
create_exception!(memtrade._core, Untrusted, Unreachable);
create_exception!(memtrade._core, Closed, PyException);
create_exception!(memtrade._core, Forked, PyException);

pub fn to_python(error: CacheError) -> PyErr {
    match error {
        CacheError::Invalid(complaint) => PyValueError::new_err(complaint),
        CacheError::Closed => Closed::new_err(error.to_string()),
        CacheError::Lease(LeaseError::Unreachable(cause)) => Unreachable::new_err(cause),
        CacheError::Lease(LeaseError::Untrusted(cause)) => Untrusted::new_err(cause),
        CacheError::Lease(LeaseError::RateLimited { retry_after }) => {
            RateLimited::new_err((error.to_string(), retry_after.as_secs_f64()))
        }
        CacheError::Lease(LeaseError::Refused { status, code, detail, constraint }) => {
            Refused::new_err((status, code, detail, constraint))
        }
    }
}
