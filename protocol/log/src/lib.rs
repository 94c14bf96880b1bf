//! Log lines on standard error: text, or JSON with the fields of `memtrade_protocol.logs`.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::SystemTime;

const TOKEN_PREFIX: &str = "mt_";
const LEAST_TOKEN_DIGITS: usize = 16;

/// Set only when the format is JSON.
static JSON_LOGGER: OnceLock<&str> = OnceLock::new();

/// Follows `MEMTRADE_LOG_FORMAT`, which the Python program that starts this one sets.
pub fn configure(logger: &'static str) {
    if std::env::var_os("MEMTRADE_LOG_FORMAT").is_some_and(|format| format == "json") {
        JSON_LOGGER.get_or_init(|| logger);
        std::panic::set_hook(Box::new(|panic| error(&panic.to_string())));
    }
}

pub fn info(message: &str) {
    write("info", message);
}

pub fn warning(message: &str) {
    write("warning", message);
}

pub fn error(message: &str) {
    write("error", message);
}

/// One write, since processes share a standard error. A closed one is no reason to stop.
fn write(level: &str, message: &str) {
    let line = match JSON_LOGGER.get() {
        Some(logger) => json_line(SystemTime::now(), level, logger, message),
        None => text_line(level, message),
    };
    let _ = io::stderr().write_all(line.as_bytes());
}

/// One line, whatever a peer put in the message.
fn text_line(level: &str, message: &str) -> String {
    format!("{level}: {}\n", redact(message).replace(char::is_control, " "))
}

fn json_line(time: SystemTime, level: &str, logger: &str, message: &str) -> String {
    let time = humantime::format_rfc3339_millis(time);
    let message = serde_json::Value::from(redact(message));
    format!(r#"{{"time":"{time}","level":"{level}","logger":"{logger}","message":{message}}}"#)
        + "\n"
}

/// No message is built from a secret, but one that quotes a proxy's reply may repeat the token.
fn redact(message: &str) -> String {
    let mut pieces = message.split(TOKEN_PREFIX);
    let mut clean = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = piece.trim_start_matches(|letter: char| letter.is_ascii_hexdigit());
        let is_token = piece.len() - rest.len() >= LEAST_TOKEN_DIGITS;
        clean.extend(if is_token {
            [TOKEN_PREFIX, "[redacted]", rest]
        } else {
            [TOKEN_PREFIX, piece, ""]
        });
    }
    clean
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn text_is_one_line_without_tokens() {
        let token = format!("mt_{}", "0f".repeat(32));
        let line = text_line("error", &format!("{token} and {token}\nfmt_args é"));
        assert_eq!(line, "error: mt_[redacted] and mt_[redacted] fmt_args é\n");
    }

    #[test]
    fn json_is_one_object_without_tokens() {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(86_400_250);
        let line = json_line(time, "warning", "it", &format!("\"a\"\nmt_{}", "0f".repeat(32)));
        assert_eq!(line.lines().count(), 1);
        let expected = json!({
            "time": "1970-01-02T00:00:00.250Z",
            "level": "warning",
            "logger": "it",
            "message": "\"a\"\nmt_[redacted]",
        });
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), expected);
    }
}
