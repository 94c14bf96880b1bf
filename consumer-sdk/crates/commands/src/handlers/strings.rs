//! Reading and writing values.

use super::expiry::Timing;
use super::{Args, Call, is};
use crate::Fault;
use crate::error::{Error, Result};
use crate::number::integer;
use crate::parser::MAX_BULK_BYTES;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Absent,
    Present,
}

#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Keep,
    Persist,
    Timed(Timing),
}

/// The options of `SET` and `GETEX`.
#[derive(Default)]
struct Options<'a> {
    condition: Option<Condition>,
    lifetime: Option<Lifetime>,
    time: &'a [u8],
    returns_old: bool,
}

impl<'a> Options<'a> {
    fn parse(words: Args<'a>, for_set: bool) -> Result<Self> {
        let mut options = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            if let Some(timing) = Timing::from_option(word) {
                choose(&mut options.lifetime, Lifetime::Timed(timing))?;
                options.time = words.next().ok_or_else(Error::syntax)?;
                continue;
            }
            match for_set {
                true if is(word, "nx") => choose(&mut options.condition, Condition::Absent)?,
                true if is(word, "xx") => choose(&mut options.condition, Condition::Present)?,
                true if is(word, "get") => options.returns_old = true,
                true if is(word, "keepttl") => choose(&mut options.lifetime, Lifetime::Keep)?,
                false if is(word, "persist") => choose(&mut options.lifetime, Lifetime::Persist)?,
                _ => return Err(Error::syntax()),
            }
        }
        Ok(options)
    }
}

/// An option may be repeated but not contradicted.
fn choose<T: Copy + PartialEq>(slot: &mut Option<T>, choice: T) -> Result {
    match slot.replace(choice) {
        Some(earlier) if earlier != choice => Err(Error::syntax()),
        _ => Ok(()),
    }
}

pub fn get(call: &mut Call, args: Args) -> Result {
    call.reply.value(call.db.read(args[1])?)
}

pub fn mget(call: &mut Call, args: Args) -> Result {
    call.reply.array(args.len() - 1);
    args[1..].iter().try_for_each(|key| call.reply.value(call.db.read(key)?))
}

pub fn set(call: &mut Call, args: Args) -> Result {
    let (key, options) = (args[1], Options::parse(&args[3..], true)?);
    let expires_at_ms = match options.lifetime {
        Some(Lifetime::Timed(timing)) => Some(timing.positive_deadline(call, options.time)?),
        Some(Lifetime::Keep) => call.db.expiry(key),
        _ => None,
    };
    if options.returns_old {
        get(call, args)?;
    }
    let allowed = options
        .condition
        .is_none_or(|wanted| call.db.contains(key) == (wanted == Condition::Present));
    if allowed {
        call.db.set(key, args[2], expires_at_ms)?;
    }
    match (options.returns_old, allowed) {
        (true, _) => {}
        (false, true) => call.reply.ok(),
        (false, false) => call.reply.null(),
    }
    Ok(())
}

pub fn setex(call: &mut Call, args: Args) -> Result {
    set_expiring(call, args, Timing::IN_SECONDS)
}

pub fn psetex(call: &mut Call, args: Args) -> Result {
    set_expiring(call, args, Timing::IN_MILLISECONDS)
}

fn set_expiring(call: &mut Call, args: Args, timing: Timing) -> Result {
    let expires_at_ms = timing.positive_deadline(call, args[2])?;
    call.db.set(args[1], args[3], Some(expires_at_ms))?;
    call.reply.ok();
    Ok(())
}

pub fn mset(call: &mut Call, args: Args) -> Result {
    let pairs = pairs(call, args)?;
    set_all(call, pairs)?;
    call.reply.ok();
    Ok(())
}

pub fn msetnx(call: &mut Call, args: Args) -> Result {
    let pairs = pairs(call, args)?;
    let all_absent = !pairs.iter().any(|[key, _]| call.db.contains(key));
    if all_absent {
        set_all(call, pairs)?;
    }
    call.reply.flag(all_absent);
    Ok(())
}

fn pairs<'a>(call: &Call, args: Args<'a>) -> Result<&'a [[&'a [u8]; 2]]> {
    match args[1..].as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => Err(Error::arity(call.name)),
    }
}

/// After a fault, drops what it had written, so that nobody reads half of the change.
fn set_all(call: &mut Call, pairs: &[[&[u8]; 2]]) -> Result {
    for (done, [key, value]) in pairs.iter().enumerate() {
        if let Err(error) = call.db.set(key, value, None) {
            for [key, _] in &pairs[..done] {
                call.db.delete(key);
            }
            return Err(error);
        }
    }
    Ok(())
}

pub fn getset(call: &mut Call, args: Args) -> Result {
    get(call, args)?;
    call.db.set(args[1], args[2], None)
}

pub fn getdel(call: &mut Call, args: Args) -> Result {
    get(call, args)?;
    call.db.delete(args[1]);
    Ok(())
}

pub fn getex(call: &mut Call, args: Args) -> Result {
    let (key, options) = (args[1], Options::parse(&args[2..], false)?);
    get(call, args)?;
    match (options.lifetime, call.db.entry(key)) {
        (Some(Lifetime::Timed(timing)), Some(_)) => {
            let expires_at_ms = timing.positive_deadline(call, options.time)?;
            call.db.set_expiry(key, Some(expires_at_ms))
        }
        (Some(Lifetime::Persist), Some(entry)) if entry.expires_at_ms.is_some() => {
            call.db.set_expiry(key, None)
        }
        _ => Ok(()),
    }
}

pub fn strlen(call: &mut Call, args: Args) -> Result {
    call.reply.integer(call.db.entry(args[1]).map_or(0, |entry| entry.length));
    Ok(())
}

pub fn getrange(call: &mut Call, args: Args) -> Result {
    let (start, end) = (integer(args[2])?, integer(args[3])?);
    let value = call.db.read(args[1])?.unwrap_or_default();
    let place = |index: i64| if index < 0 { index + value.len() as i64 } else { index }.max(0);
    let (first, past_last) = (place(start) as usize, (place(end) as usize + 1).min(value.len()));
    let is_backwards = start < 0 && start > end;
    let range = value.get(first..past_last).filter(|_| !is_backwards);
    call.reply.value(Some(range.unwrap_or_default()))
}

pub fn append(call: &mut Call, args: Args) -> Result {
    overwrite(call, args[1], None, args[2])
}

pub fn setrange(call: &mut Call, args: Args) -> Result {
    let offset =
        usize::try_from(integer(args[2])?).map_err(|_| Error::new("offset is out of range"))?;
    if args[3].is_empty() {
        return strlen(call, args);
    }
    overwrite(call, args[1], Some(offset), args[3])
}

/// Writes `patch` into a value, at its end unless there is an offset.
fn overwrite(call: &mut Call, key: &[u8], offset: Option<usize>, patch: &[u8]) -> Result {
    let max_memory_bytes = call.db.keyspace.max_memory_bytes();
    let (old, expires_at_ms) = call.db.get_with_expiry(key)?.unwrap_or_default();
    let start = offset.unwrap_or(old.len());
    let end = start + patch.len();
    if end > MAX_BULK_BYTES {
        return Err(Error::new("string exceeds maximum allowed size (proto-max-bulk-len)"));
    }
    if end as u64 > max_memory_bytes {
        return Err(Fault::NoRoom.into());
    }
    let mut value = vec![0; end.max(old.len())];
    value[..old.len()].copy_from_slice(old);
    value[start..end].copy_from_slice(patch);
    call.db.set(key, &value, expires_at_ms)?;
    call.reply.integer(value.len());
    Ok(())
}
