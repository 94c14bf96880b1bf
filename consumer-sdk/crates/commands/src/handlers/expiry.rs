//! Setting and reading when keys expire.

use super::{Args, Call, is};
use crate::error::{Error, Result};
use crate::number::integer;

/// How a command counts time: its unit, and whether from now or from 1970.
#[derive(Clone, Copy, PartialEq)]
pub struct Timing {
    unit_ms: i64,
    from_now: bool,
}

impl Timing {
    pub const IN_SECONDS: Self = Self { unit_ms: 1000, from_now: true };
    pub const IN_MILLISECONDS: Self = Self { unit_ms: 1, from_now: true };
    const AT_SECOND: Self = Self { unit_ms: 1000, from_now: false };
    const AT_MILLISECOND: Self = Self { unit_ms: 1, from_now: false };

    pub fn from_option(word: &[u8]) -> Option<Self> {
        let options = [
            ("ex", Self::IN_SECONDS),
            ("px", Self::IN_MILLISECONDS),
            ("exat", Self::AT_SECOND),
            ("pxat", Self::AT_MILLISECOND),
        ];
        options.into_iter().find(|(name, _)| is(word, name)).map(|(_, timing)| timing)
    }

    /// The Unix time in milliseconds, for the commands that refuse zero and less.
    pub fn positive_deadline(self, call: &Call, time: &[u8]) -> Result<u64> {
        match integer(time)? {
            ..=0 => Err(invalid_time(call)),
            time => self.deadline(call, time),
        }
    }

    /// Times before 1970 become 0, which is just as much in the past.
    fn deadline(self, call: &Call, time: i64) -> Result<u64> {
        let origin_ms = self.origin_ms(call) as i64;
        let at_ms = time.checked_mul(self.unit_ms).and_then(|ms| ms.checked_add(origin_ms));
        Ok(at_ms.ok_or_else(|| invalid_time(call))?.max(0) as u64)
    }

    fn origin_ms(self, call: &Call) -> u64 {
        if self.from_now { call.db.keyspace.now_ms() } else { 0 }
    }
}

fn invalid_time(call: &Call) -> Error {
    Error::new(format!("invalid expire time in '{}' command", call.name))
}

#[derive(Default)]
struct Conditions {
    if_none: bool,
    if_any: bool,
    if_later: bool,
    if_sooner: bool,
}

impl Conditions {
    fn parse(words: Args) -> Result<Self> {
        let mut parsed = Self::default();
        for word in words {
            match word {
                _ if is(word, "nx") => parsed.if_none = true,
                _ if is(word, "xx") => parsed.if_any = true,
                _ if is(word, "gt") => parsed.if_later = true,
                _ if is(word, "lt") => parsed.if_sooner = true,
                _ => return Err(Error::quoting("Unsupported option ", word, "")),
            }
        }
        if parsed.if_none && (parsed.if_any || parsed.if_later || parsed.if_sooner) {
            return Err(Error::new(
                "NX and XX, GT or LT options at the same time are not compatible",
            ));
        }
        if parsed.if_later && parsed.if_sooner {
            return Err(Error::new("GT and LT options at the same time are not compatible"));
        }
        Ok(parsed)
    }

    fn allow(&self, old_ms: Option<u64>, new_ms: u64) -> bool {
        match old_ms {
            None => !self.if_any && !self.if_later,
            Some(old_ms) if self.if_later => new_ms > old_ms,
            Some(old_ms) if self.if_sooner => new_ms < old_ms,
            Some(_) => !self.if_none,
        }
    }
}

pub fn expire(call: &mut Call, args: Args) -> Result {
    change(call, args, Timing::IN_SECONDS)
}

pub fn pexpire(call: &mut Call, args: Args) -> Result {
    change(call, args, Timing::IN_MILLISECONDS)
}

pub fn expireat(call: &mut Call, args: Args) -> Result {
    change(call, args, Timing::AT_SECOND)
}

pub fn pexpireat(call: &mut Call, args: Args) -> Result {
    change(call, args, Timing::AT_MILLISECOND)
}

fn change(call: &mut Call, args: Args, timing: Timing) -> Result {
    let conditions = Conditions::parse(&args[3..])?;
    let at_ms = timing.deadline(call, integer(args[2])?)?;
    let allowed =
        call.db.entry(args[1]).is_some_and(|old| conditions.allow(old.expires_at_ms, at_ms));
    if allowed {
        call.db.set_expiry(args[1], Some(at_ms))?;
    }
    call.reply.flag(allowed);
    Ok(())
}

pub fn persist(call: &mut Call, args: Args) -> Result {
    let had_expiry = call.db.expiry(args[1]).is_some();
    if had_expiry {
        call.db.set_expiry(args[1], None)?;
    }
    call.reply.flag(had_expiry);
    Ok(())
}

pub fn ttl(call: &mut Call, args: Args) -> Result {
    report(call, args, Timing::IN_SECONDS)
}

pub fn pttl(call: &mut Call, args: Args) -> Result {
    report(call, args, Timing::IN_MILLISECONDS)
}

pub fn expiretime(call: &mut Call, args: Args) -> Result {
    report(call, args, Timing::AT_SECOND)
}

pub fn pexpiretime(call: &mut Call, args: Args) -> Result {
    report(call, args, Timing::AT_MILLISECOND)
}

fn report(call: &mut Call, args: Args, timing: Timing) -> Result {
    match call.db.entry(args[1]).map(|entry| entry.expires_at_ms) {
        None => call.reply.integer(-2),
        Some(None) => call.reply.integer(-1),
        Some(Some(at_ms)) => {
            let (ms, unit_ms) =
                (at_ms.saturating_sub(timing.origin_ms(call)), timing.unit_ms as u64);
            call.reply.integer((ms + unit_ms / 2) / unit_ms);
        }
    }
    Ok(())
}
