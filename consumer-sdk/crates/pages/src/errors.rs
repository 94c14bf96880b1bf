use memtrade_lease::LeaseError;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Lease(#[from] LeaseError),
    #[error("{0}")]
    Spill(String),
    #[error("{0}")]
    NotServed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PageError {
    #[error("the page is lost: too few of its copies are left")]
    Lost,
    #[error("the producers that hold the page did not come back in time")]
    Unreachable,
    #[error("no producer or spill file could take the page in time")]
    Full,
    #[error("the page store is closed")]
    Closed,
}
