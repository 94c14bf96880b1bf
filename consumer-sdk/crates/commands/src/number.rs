//! Whole numbers, read as strictly as Redis reads them.

/// Accepts only the text that printing the number would give: no `+`, space or leading zero.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}
