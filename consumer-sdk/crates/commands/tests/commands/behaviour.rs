use memtrade_commands::{Flow, Session, Settings};

use crate::support::{Client, words};

#[test]
fn expiries_count_down_and_survive_rewrites() {
    let mut client = Client::new();
    client.run("SET a 1 PX 2500; INCR a; APPEND a 0; INCRBYFLOAT a 1; SET a 5 KEEPTTL; RENAME a b");
    client.memory.advance(1000);
    assert_eq!(client.run("MULTI; PTTL b; TTL b; PEXPIRETIME b; EXEC"), "*3 :1500 :2 :1002500");
    client.memory.advance(1);
    assert_eq!(client.run("TTL b"), ":1");
}

#[test]
fn a_key_that_expires_while_watched_aborts_the_transaction() {
    let mut client = Client::new();
    client.run("SET a 1 PX 10; WATCH a");
    client.memory.advance(11);
    assert_eq!(client.run("MULTI; EXEC"), "*-1");
    assert_eq!(client.run("WATCH a; MULTI; EXEC"), "*0");
}

#[test]
fn a_closed_connection_leaves_the_watches_of_others_in_place() {
    let mut client = Client::new();
    let mut other = Session::new(&client.server, "other".into());
    let _ = other.execute(&mut client.memory, &words("WATCH a"), &mut Vec::new());
    assert!(client.run("WATCH a; CLIENT LIST").contains("addr=other"));
    drop(other);
    assert!(!client.run("CLIENT LIST").contains("addr=other"));
    assert_eq!(client.run("SET a 1; DEL a; MULTI; EXEC"), "*-1");
}

#[test]
fn floats_are_added_with_the_precision_of_redis() {
    let mut client = Client::new();
    assert_eq!(client.run("SET f 0.1; INCRBYFLOAT f 0.2"), "$3 0.3");
    assert_eq!(client.run("SET f 9007199254740992; INCRBYFLOAT f 1"), "$16 9007199254740993");
    // Both end in a 5 at the 18th decimal, and go to the even neighbour.
    assert_eq!(client.run("INCRBYFLOAT down 0x1p-18"), "$19 0.00000381469726562");
    assert_eq!(client.run("INCRBYFLOAT up 0x3p-18"), "$19 0.00001144409179688");
}

#[test]
fn hints_name_the_keys_that_are_then_fetched() {
    let mut client = Client::new();
    let mut hints = Vec::new();
    let requests = "GET a; SET b 1; SET b 1 GET; MGET c d; GET; SELECT 1; INCR a; COPY a e; TTL a";
    for request in requests.split("; ") {
        client.session.keys_to_prefetch(&words(request), |key| hints.push(key.to_vec()));
        client.run(request);
    }
    client.run("MULTI; GET f; APPEND g x");
    client.session.keys_to_prefetch(&words("EXEC"), |key| hints.push(key.to_vec()));
    client.run("EXEC");
    assert_eq!(hints.len(), 8);
    assert_eq!(hints, client.memory.fetched);
}

#[test]
fn nothing_is_run_or_fetched_before_login() {
    let mut client = Client::with(Settings { password: Some(b"secret".into()), port: 0 });
    for attempt in ["AUTH secre", "AUTH secrets", "AUTH ", "AUTH root secret", "HELLO 3"] {
        assert!(client.run(attempt).starts_with('-'));
        assert_eq!(client.run("SET a 1"), "-NOAUTH Authentication required.");
    }
    client.session.keys_to_prefetch(&words("GET a"), |_| panic!("fetched for a stranger"));
    assert_eq!(client.run("AUTH secret; SET a 1"), "+OK");
}

#[test]
fn a_password_is_pointed_out_where_none_is_set() {
    let mut client = Client::new();
    assert!(client.run("AUTH secret").starts_with("-ERR AUTH <password> called without any"));
    assert_eq!(client.run("AUTH default anything"), "+OK");
}

#[test]
fn signs_of_http_close_the_connection_for_good() {
    for sign in ["POST /", "host: localhost"] {
        let Client { mut session, mut memory, .. } = Client::new();
        let mut out = Vec::new();
        for request in [sign, "SET a 1"] {
            assert_eq!(session.execute(&mut memory, &words(request), &mut out), Flow::Close);
        }
        assert!(out.is_empty() && memory.values.is_empty());
    }
}
