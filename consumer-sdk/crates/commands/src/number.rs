//! Whole numbers, read as strictly as Redis reads them.

use crate::error::{Error, Result};

/// Accepts only the text that printing the number would give: no `+`, space or leading zero.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

pub fn integer(text: &[u8]) -> Result<i64> {
    parse_integer(text).ok_or_else(|| Error::new("value is not an integer or out of range"))
}

/// A size as `redis.conf` writes it: `1k` is 1000 bytes and `1kb` is 1024.
pub fn parse_bytes(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?.to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit_bytes: u64 = match unit {
        "" | "b" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "kb" => 1 << 10,
        "mb" => 1 << 20,
        "gb" => 1 << 30,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(unit_bytes)
}
