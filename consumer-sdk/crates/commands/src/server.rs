//! What all connections share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

use crate::watch::WatchedKeys;

#[derive(Clone, Default)]
pub struct Settings {
    /// The password of the user `default`, if one is needed.
    pub password: Option<Vec<u8>>,
    /// The port that `INFO` reports.
    pub port: u16,
}

pub struct Server {
    password: Option<Digest>,
    pub(crate) port: u16,
    pub(crate) started: Instant,
    pub(crate) clients: RefCell<BTreeMap<u64, Rc<Client>>>,
    pub(crate) watched: WatchedKeys,
    /// One bit for each database that may hold keys.
    pub(crate) databases_in_use: Cell<u16>,
    pub(crate) connections: Counter,
    pub(crate) commands: Counter,
    pub(crate) hits: Counter,
    pub(crate) misses: Counter,
}

/// What has happened since the server started.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub connections: u64,
    pub commands: u64,
    pub hits: u64,
    pub misses: u64,
}

/// The part of a session that `CLIENT LIST` shows to others.
pub(crate) struct Client {
    pub id: u64,
    pub peer: String,
    pub connected: Instant,
    pub name: RefCell<String>,
    pub library_name: RefCell<String>,
    pub library_version: RefCell<String>,
    pub database: Cell<u8>,
    pub resp3: Cell<bool>,
}

#[derive(Default)]
pub(crate) struct Counter(Cell<u64>);

impl Counter {
    pub fn add_one(&self) {
        self.0.set(self.0.get() + 1);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

impl Server {
    pub fn new(settings: Settings) -> Rc<Self> {
        Rc::new(Self {
            password: settings.password.map(|password| digest(&SHA256, &password)),
            port: settings.port,
            started: Instant::now(),
            clients: RefCell::default(),
            watched: WatchedKeys::default(),
            databases_in_use: Cell::new(0),
            connections: Counter::default(),
            commands: Counter::default(),
            hits: Counter::default(),
            misses: Counter::default(),
        })
    }

    pub fn totals(&self) -> Totals {
        Totals {
            connections: self.connections.get(),
            commands: self.commands.get(),
            hits: self.hits.get(),
            misses: self.misses.get(),
        }
    }

    pub(crate) fn needs_password(&self) -> bool {
        self.password.is_some()
    }

    /// Compares digests, so that the time taken shows neither the password's bytes nor its length.
    pub(crate) fn accepts(&self, user: &[u8], password: &[u8]) -> bool {
        let offered = digest(&SHA256, password);
        let matches = |known: Digest| known.as_ref().ct_eq(offered.as_ref()).into();
        self.password.is_none_or(matches) && user == b"default"
    }

    pub(crate) fn connect(&self, peer: String) -> Rc<Client> {
        self.connections.add_one();
        let client = Rc::new(Client {
            id: self.connections.get(),
            peer,
            connected: Instant::now(),
            name: RefCell::default(),
            library_name: RefCell::default(),
            library_version: RefCell::default(),
            database: Cell::new(0),
            resp3: Cell::new(false),
        });
        self.clients.borrow_mut().insert(client.id, client.clone());
        client
    }
}
