use crate::support::Client;

#[test]
fn a_transaction_that_grows_too_large_runs_nothing() {
    let mut client = Client::new();
    let value = vec![b'x'; 1 << 20];
    let mut out = Vec::new();
    client.run("MULTI");
    for _ in 0..130 {
        let _ = client.session.execute(&mut client.memory, &[b"SET", b"a", &value], &mut out);
    }
    let replies = String::from_utf8(out).unwrap();
    assert_eq!(replies.lines().position(|line| line.contains("at most 128 MiB")), Some(127));
    assert!(client.run("EXEC").starts_with("-EXECABORT"));
    assert_eq!(client.run("DBSIZE"), ":0");
}

#[test]
fn a_watch_that_was_refused_aborts_the_transaction() {
    let mut client = Client::new();
    let key = vec![b'k'; 16 << 20];
    let mut out = Vec::new();
    let _ = client.session.execute(&mut client.memory, &[b"WATCH", &key], &mut out);
    assert!(out.starts_with(b"-ERR a connection may watch at most"));
    assert_eq!(client.run("MULTI; EXEC"), "*-1");
    assert_eq!(client.run("WATCH a; MULTI; EXEC"), "*0");
}

#[test]
fn a_short_request_cannot_ask_for_unbounded_memory() {
    let mut client = Client::new();
    assert!(client.run("SETRANGE a 500000000 x").starts_with("-OOM"));
    client.run("SETRANGE a 60000000 x");
    assert!(client.run("LCS a a").starts_with("-ERR Insufficient memory"));
    assert!(client.run(&format!("MGET{}", " a".repeat(1000))).contains("would exceed 512 MiB"));
}

#[test]
fn a_pattern_with_many_stars_does_not_blow_up() {
    let mut client = Client::new();
    client.run(&format!("SET {} 1", "a".repeat(1000)));
    assert_eq!(client.run(&format!("KEYS {}b", "a*".repeat(500))), "*0");
    assert!(client.run(&format!("KEYS {}", "a*".repeat(500))).starts_with("*1 "));
    assert!(client.run(&format!("KEYS {}", "?".repeat(4097))).contains("at most 4096 bytes"));
}
