//! Logging in, and choosing a protocol and a database.

use super::client::label;
use super::{Args, Call, REDIS_VERSION, is};
use crate::Flow;
use crate::database::parse_database;
use crate::error::{Error, Result};
use crate::number::parse_integer;

pub fn ping(call: &mut Call, args: Args) -> Result {
    match args {
        [_] => call.reply.status("PONG"),
        [_, message] => call.reply.bulk(message),
        _ => return Err(Error::arity(call.name)),
    }
    Ok(())
}

pub fn echo(call: &mut Call, args: Args) -> Result {
    call.reply.bulk(args[1]);
    Ok(())
}

pub fn select(call: &mut Call, args: Args) -> Result {
    call.db.number = parse_database(args[1])?;
    call.state.client.database.set(call.db.number);
    call.reply.ok();
    Ok(())
}

pub fn auth(call: &mut Call, args: Args) -> Result {
    match args {
        [_, _] if !call.db.server.needs_password() => {
            return Err(Error::new(
                "AUTH <password> called without any password configured for the default user. \
                 Are you sure your configuration is correct?",
            ));
        }
        [_, password] => log_in(call, b"default", password)?,
        [_, user, password] => log_in(call, user, password)?,
        _ => return Err(Error::syntax()),
    }
    call.reply.ok();
    Ok(())
}

fn log_in(call: &mut Call, user: &[u8], password: &[u8]) -> Result {
    if !call.db.server.accepts(user, password) {
        return Err(Error::coded(
            "WRONGPASS",
            "invalid username-password pair or user is disabled.",
        ));
    }
    call.state.is_authenticated = true;
    Ok(())
}

pub fn hello(call: &mut Call, args: Args) -> Result {
    let resp3 = match args.get(1).map(|version| parse_integer(version)) {
        None => call.reply.resp3,
        Some(Some(version @ (2 | 3))) => version == 3,
        Some(Some(_)) => return Err(Error::coded("NOPROTO", "unsupported protocol version")),
        Some(None) => return Err(Error::new("Protocol version is not an integer or out of range")),
    };
    let mut options = args.get(2..).unwrap_or_default();
    loop {
        options = match options {
            [] => break,
            [option, user, password, rest @ ..] if is(option, "auth") => {
                log_in(call, user, password)?;
                rest
            }
            [option, text, rest @ ..] if is(option, "setname") => {
                call.state.client.name.replace(label("Client names", text)?);
                rest
            }
            [option, ..] => {
                return Err(Error::quoting("Syntax error in HELLO option '", option, "'"));
            }
        };
    }
    if !call.state.is_authenticated {
        return Err(Error::coded(
            "NOAUTH",
            "HELLO must be called with the client already authenticated, otherwise the HELLO AUTH \
             <user> <pass> option can be used to authenticate the client and select the RESP \
             protocol version at the same time",
        ));
    }
    call.state.client.resp3.set(resp3);
    call.reply.resp3 = resp3;
    greet(call);
    Ok(())
}

fn greet(call: &mut Call) {
    let reply = &mut call.reply;
    reply.map(7);
    for word in ["server", "redis", "version", REDIS_VERSION, "proto"] {
        reply.bulk(word);
    }
    reply.integer(if reply.resp3 { 3 } else { 2 });
    reply.bulk("id");
    reply.integer(call.state.client.id);
    for word in ["mode", "standalone", "role", "master", "modules"] {
        reply.bulk(word);
    }
    reply.array(0);
}

pub fn quit(call: &mut Call, _: Args) -> Result {
    call.state.flow = Flow::Close;
    call.reply.ok();
    Ok(())
}

pub fn reset(call: &mut Call, _: Args) -> Result {
    let state = &mut call.state;
    state.end_transaction(call.db.server);
    state.is_authenticated = !call.db.server.needs_password();
    state.client.name.take();
    state.client.database.set(0);
    state.client.resp3.set(false);
    call.reply.status("RESET");
    Ok(())
}
