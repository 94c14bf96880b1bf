//! Redis's protocol and commands, over any keyspace and without I/O.
//!
//! A program makes one [`Server`], and a [`Parser`] and a [`Session`] for each connection. All of
//! them live on one thread, which is what makes each command and each transaction atomic.

mod keyspace;
mod number;
mod parser;
mod server;
mod session;

pub use keyspace::{Entry, Facts, Fault, Keyspace};
pub use parser::{Parser, ProtocolError};
pub use server::{Server, Settings};
pub use session::{Flow, Session};
