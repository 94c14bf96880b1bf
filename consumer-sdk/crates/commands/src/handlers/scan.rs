//! Listing keys.

use super::{Args, Call, is};
use crate::error::{Error, Result};
use crate::glob::Glob;
use crate::number::integer;
use crate::reply::Reply;

const DEFAULT_COUNT: usize = 10;

pub fn keys(call: &mut Call, args: Args) -> Result {
    let glob = Glob::new(args[1])?;
    let mut found = Found::default();
    call.db.for_each_key(|key| {
        if glob.matches(key) {
            found.push(key, &call.reply);
        }
    });
    found.write(&mut call.reply)
}

pub fn scan(call: &mut Call, args: Args) -> Result {
    let cursor = parse_cursor(args[1]).ok_or_else(|| Error::new("invalid cursor"))?;
    let (mut pattern, mut count, mut wants_strings) = (&b"*"[..], DEFAULT_COUNT, true);
    for option in args[2..].chunks(2) {
        match option {
            [name, value] if is(name, "match") => pattern = value,
            [name, value] if is(name, "type") => wants_strings = is(value, "string"),
            [name, value] if is(name, "count") => match integer(value)? {
                ..=0 => return Err(Error::syntax()),
                positive => count = positive as usize,
            },
            _ => return Err(Error::syntax()),
        }
    }
    let glob = Glob::new(pattern)?;
    let mut found = Found::default();
    let next = call.db.scan(cursor, count, |key| {
        if wants_strings && glob.matches(key) {
            found.push(key, &call.reply);
        }
    });
    call.reply.array(2);
    call.reply.bulk(itoa::Buffer::new().format(next));
    found.write(&mut call.reply)
}

/// Follows `strtoul`, which takes nothing for zero and wraps a negative number.
fn parse_cursor(text: &[u8]) -> Option<u64> {
    match str::from_utf8(text).ok()? {
        "" => Some(0),
        text => {
            let cursor: i128 = text.parse().ok()?;
            u64::try_from(cursor.unsigned_abs()).is_ok().then_some(cursor as u64)
        }
    }
}

/// Keys in their wire form, held back until their number is known.
#[derive(Default)]
struct Found {
    count: usize,
    encoded: Vec<u8>,
}

impl Found {
    /// Stops collecting once `write` is bound to fail.
    fn push(&mut self, key: &[u8], reply: &Reply) {
        if reply.check_room(self.encoded.len()).is_ok() {
            self.count += 1;
            Reply::new(&mut self.encoded, reply.resp3).bulk(key);
        }
    }

    fn write(self, reply: &mut Reply) -> Result {
        reply.check_room(self.encoded.len())?;
        reply.array(self.count);
        reply.out.extend(self.encoded);
        Ok(())
    }
}
