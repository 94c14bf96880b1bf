//! The core's exceptions. The Python layer turns them into the public ones.

use memtrade_cache::CacheError;
use memtrade_lease::LeaseError;
use memtrade_pages::{OpenError, PageError};
use memtrade_region::RegionError;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(memtrade._core, Refused, PyException);
create_exception!(memtrade._core, Unreachable, PyException);
create_exception!(memtrade._core, RateLimited, Unreachable);
create_exception!(memtrade._core, Untrusted, Unreachable);
create_exception!(memtrade._core, Closed, PyException);
create_exception!(memtrade._core, Forked, PyException);
create_exception!(memtrade._core, Unavailable, PyException);
create_exception!(memtrade._core, PagingFailed, PyException);

pub fn to_python(error: CacheError) -> PyErr {
    match error {
        CacheError::Invalid(complaint) => PyValueError::new_err(complaint),
        CacheError::Closed => Closed::new_err(error.to_string()),
        CacheError::Lease(error) => from_lease(error),
    }
}

pub fn from_region(error: RegionError) -> PyErr {
    match error {
        RegionError::Invalid(complaint) | RegionError::Open(OpenError::Invalid(complaint)) => {
            PyValueError::new_err(complaint)
        }
        RegionError::Open(OpenError::Spill(_)) => PyValueError::new_err(error.to_string()),
        RegionError::Open(OpenError::NotServed(_)) => Unreachable::new_err(error.to_string()),
        RegionError::Open(OpenError::Lease(error)) => from_lease(error),
        RegionError::Unavailable(cause) => Unavailable::new_err(cause),
        RegionError::Page(PageError::Closed) => Closed::new_err(error.to_string()),
        RegionError::Page(_) => PagingFailed::new_err(error.to_string()),
    }
}

fn from_lease(error: LeaseError) -> PyErr {
    match error {
        LeaseError::Unreachable(cause) => Unreachable::new_err(cause),
        LeaseError::Untrusted(cause) => Untrusted::new_err(cause),
        LeaseError::RateLimited { retry_after } => {
            RateLimited::new_err((error.to_string(), retry_after.as_secs_f64()))
        }
        LeaseError::Refused { status, code, detail, constraint } => {
            Refused::new_err((status, code, detail, constraint))
        }
    }
}
