//! One connection's state.

use std::rc::Rc;

use crate::{Keyspace, Server};

/// What to do with the connection after a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Flow {
    Continue,
    /// Send what has been written, run nothing more, and close.
    Close,
}

/// Dropping a session ends its watches.
pub struct Session {
    server: Rc<Server>,
}

impl Session {
    /// `peer` is the client's address, for `CLIENT LIST`.
    pub fn new(server: &Rc<Server>, _peer: String) -> Self {
        Self { server: server.clone() }
    }

    pub fn is_authenticated(&self) -> bool {
        self.server.settings.password.is_none()
    }

    /// Visits the keys whose values this request will probably `get`. It is only a hint.
    pub fn keys_to_prefetch(&self, args: &[&[u8]], mut visit: impl FnMut(&[u8])) {
        if args.len() == 2 && args[0].eq_ignore_ascii_case(b"get") {
            visit(args[1]);
        }
    }

    /// Runs one request and appends its reply to `out`. Empty `args` do nothing.
    pub fn execute(
        &mut self,
        keyspace: &mut impl Keyspace,
        args: &[&[u8]],
        out: &mut Vec<u8>,
    ) -> Flow {
        let Some(name) = args.first() else { return Flow::Continue };
        match (&name.to_ascii_lowercase()[..], &args[1..]) {
            (b"ping", []) => out.extend(b"+PONG\r\n"),
            (b"get", [key]) => match keyspace.get(key) {
                Ok(Some(value)) => out
                    .extend([format!("${}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()),
                Ok(None) => out.extend(b"$-1\r\n"),
                Err(_) => out.extend(b"-ERR unavailable\r\n"),
            },
            (b"set", [key, value]) => match keyspace.set(key, value, None) {
                Ok(()) => out.extend(b"+OK\r\n"),
                Err(_) => out.extend(b"-ERR not stored\r\n"),
            },
            _ => out.extend(b"-ERR unknown command\r\n"),
        }
        Flow::Continue
    }
}
