use crate::support::Client;

const NO_ROOM: &str = "-OOM command not allowed when used memory > 'maxmemory'.";

#[test]
fn a_value_that_cannot_be_read_is_an_error_and_nothing_changes() {
    let mut client = Client::new();
    client.run("SET n 41 EX 100; SET other 1");
    client.memory.unreadable = &[b"n"];
    let before = client.memory.values.clone();
    let requests = "GET n; MGET other n; INCR n; DECRBY n 2; INCRBYFLOAT n 1; APPEND n x; \
        SETRANGE n 0 x; GETRANGE n 0 1; GETSET n x; GETDEL n; GETEX n PERSIST; SET n x GET; \
        RENAME n other; RENAMENX n new; COPY n other REPLACE; MOVE n 1; LCS other n";
    for request in requests.split("; ") {
        assert_eq!(client.run(request), "-ERR timed out", "{request}");
        assert_eq!(client.memory.values, before, "{request}");
    }
}

#[test]
fn a_lock_that_cannot_be_read_is_still_held() {
    let mut client = Client::new();
    client.run("SET lock mine");
    client.memory.unreadable = &[b"lock"];
    assert_eq!(client.run("SET lock yours NX"), "$-1");
    assert_eq!(client.run("SETNX lock yours"), ":0");
}

#[test]
fn a_write_that_fails_has_an_error_for_its_only_reply() {
    let mut client = Client::new();
    client.run("SET n 41; SET source 1");
    client.memory.unwritable = &[b"n"];
    let before = client.memory.values.clone();
    let requests = "SET n 1; SET n 1 GET; SETEX n 9 1; GETSET n 1; INCR n; INCRBYFLOAT n 1; \
        APPEND n x; RENAME source n; COPY source n REPLACE";
    for request in requests.split("; ") {
        assert_eq!(client.run(request), NO_ROOM, "{request}");
        assert_eq!(client.memory.values, before, "{request}");
    }
}

#[test]
fn half_of_an_mset_is_never_seen() {
    let mut client = Client::new();
    client.memory.unwritable = &[b"b"];
    for request in ["MSET a 1 b 1 c 1", "MSETNX a 1 b 1 c 1"] {
        assert_eq!(client.run(request), NO_ROOM);
        assert_eq!(client.run("DBSIZE"), ":0");
    }
}

#[test]
fn a_fault_in_a_transaction_fails_only_its_own_command() {
    let mut client = Client::new();
    client.memory.unreadable = &[b"b"];
    assert_eq!(client.run("MULTI; INCR a; MGET a b; INCR a; EXEC"), "*3 :1 -ERR timed out :2");
}

#[test]
fn losing_a_watched_key_aborts_the_transaction() {
    let mut client = Client::new();
    client.run("SET n 1; WATCH n");
    client.memory.values.clear();
    assert_eq!(client.run("MULTI; SET n 2; EXEC"), "*-1");
}

#[test]
fn a_refused_resize_says_why() {
    let reply = Client::new().run("CONFIG SET maxmemory 1gb");
    assert!(reply.starts_with("-ERR CONFIG SET failed") && reply.ends_with("the size is fixed"));
}
