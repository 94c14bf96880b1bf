//! What each command does. A handler gets all the request's words, already checked for arity.

pub mod catalog;
pub mod client;
pub mod config;
pub mod connection;
pub mod counters;
pub mod expiry;
pub mod info;
pub mod keys;
pub mod lcs;
pub mod scan;
pub mod strings;
pub mod transactions;

use crate::database::Database;
use crate::error::Result;
use crate::reply::Reply;
use crate::session::State;
use crate::table::Command;

/// The release whose replies these are. Clients choose their commands by it.
const REDIS_VERSION: &str = "7.0.15";

pub type Args<'a> = &'a [&'a [u8]];
pub type Handler = fn(&mut Call, Args) -> Result;

pub struct Call<'a> {
    pub db: Database<'a>,
    pub reply: Reply<'a>,
    pub state: &'a mut State,
    /// The running command's name, for its errors.
    pub name: &'static str,
}

impl Call<'_> {
    /// Writes exactly one reply: an error replaces whatever the handler had begun.
    pub fn run(&mut self, command: &Command, args: Args) {
        self.name = command.name;
        self.db.server.commands.add_one();
        let start = self.reply.out.len();
        if let Err(error) = (command.handler)(self, args) {
            self.reply.out.truncate(start);
            error.write(self.reply.out);
        }
    }
}

pub fn is(argument: &[u8], word: &str) -> bool {
    argument.eq_ignore_ascii_case(word.as_bytes())
}
