//! Arithmetic on values.

use super::{Args, Call};
use crate::error::{Error, Result};
use crate::long_double;
use crate::number::integer;

pub fn incr(call: &mut Call, args: Args) -> Result {
    add(call, args[1], 1)
}

pub fn decr(call: &mut Call, args: Args) -> Result {
    add(call, args[1], -1)
}

pub fn incrby(call: &mut Call, args: Args) -> Result {
    add(call, args[1], integer(args[2])?)
}

pub fn decrby(call: &mut Call, args: Args) -> Result {
    let step = integer(args[2])?.checked_neg();
    add(call, args[1], step.ok_or_else(|| Error::new("decrement would overflow"))?)
}

fn add(call: &mut Call, key: &[u8], step: i64) -> Result {
    let (old, expires_at_ms) = call.db.get_with_expiry(key)?.unwrap_or((b"0", None));
    let sum = integer(old)?
        .checked_add(step)
        .ok_or_else(|| Error::new("increment or decrement would overflow"))?;
    call.db.set(key, itoa::Buffer::new().format(sum).as_bytes(), expires_at_ms)?;
    call.reply.integer(sum);
    Ok(())
}

pub fn incrbyfloat(call: &mut Call, args: Args) -> Result {
    let (old, expires_at_ms) = call.db.get_with_expiry(args[1])?.unwrap_or((b"0", None));
    let sum = long_double::add(old, args[2])?;
    call.reply.value(Some(sum.as_bytes()))?;
    call.db.set(args[1], sum.as_bytes(), expires_at_ms)
}
