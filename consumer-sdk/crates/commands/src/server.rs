//! What all connections share.

use std::rc::Rc;

#[derive(Clone, Default)]
pub struct Settings {
    /// The password of the user `default`, if one is needed.
    pub password: Option<Vec<u8>>,
    /// The port that `INFO` reports.
    pub port: u16,
}

pub struct Server {
    pub(crate) settings: Settings,
}

impl Server {
    pub fn new(settings: Settings) -> Rc<Self> {
        Rc::new(Self { settings })
    }
}
