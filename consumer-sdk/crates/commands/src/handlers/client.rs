//! `CLIENT`: naming and listing connections.

use super::{Args, Call, is};
use crate::error::{Error, Result};
use crate::number::parse_integer;
use crate::server::Client;

const MAX_LABEL_BYTES: usize = 1024;

/// Text that can stand as one field of `CLIENT LIST`.
pub fn label(subject: &str, text: &[u8]) -> Result<String> {
    if !text.iter().all(u8::is_ascii_graphic) {
        let problem = "cannot contain spaces, newlines or special characters.";
        return Err(Error::new(format!("{subject} {problem}")));
    }
    if text.len() > MAX_LABEL_BYTES {
        return Err(Error::new(format!(
            "{subject} cannot be longer than {MAX_LABEL_BYTES} bytes."
        )));
    }
    Ok(String::from_utf8_lossy(text).into())
}

pub fn id(call: &mut Call, _: Args) -> Result {
    call.reply.integer(call.state.client.id);
    Ok(())
}

pub fn getname(call: &mut Call, _: Args) -> Result {
    let name = call.state.client.name.borrow();
    call.reply.value(Some(name.as_bytes()).filter(|name| !name.is_empty()))
}

pub fn setname(call: &mut Call, args: Args) -> Result {
    call.state.client.name.replace(label("Client names", args[2])?);
    call.reply.ok();
    Ok(())
}

pub fn setinfo(call: &mut Call, args: Args) -> Result {
    let client = &call.state.client;
    match args[2] {
        field if is(field, "lib-name") => client.library_name.replace(label("lib-name", args[3])?),
        field if is(field, "lib-ver") => client.library_version.replace(label("lib-ver", args[3])?),
        field => return Err(Error::quoting("Unrecognized option '", field, "'")),
    };
    call.reply.ok();
    Ok(())
}

pub fn info(call: &mut Call, _: Args) -> Result {
    call.reply.text(&describe(&call.state.client));
    Ok(())
}

pub fn list(call: &mut Call, args: Args) -> Result {
    let clients = call.db.server.clients.borrow();
    let mut ids: Vec<u64> = match &args[2..] {
        [] => clients.keys().copied().collect(),
        [filter, kind] if is(filter, "type") => match &kind.to_ascii_lowercase()[..] {
            b"normal" => clients.keys().copied().collect(),
            b"master" | b"replica" | b"slave" | b"pubsub" => Vec::new(),
            _ => return Err(Error::quoting("Unknown client type '", kind, "'")),
        },
        [filter, ids @ ..] if is(filter, "id") && !ids.is_empty() => ids
            .iter()
            .map(|id| parse_integer(id).map(|id| id as u64))
            .collect::<Option<_>>()
            .ok_or_else(|| Error::new("Invalid client ID"))?,
        _ => return Err(Error::syntax()),
    };
    ids.sort_unstable();
    ids.dedup();
    let lines = ids.iter().filter_map(|id| clients.get(id)).map(|client| describe(client));
    call.reply.text(&lines.collect::<String>());
    Ok(())
}

fn describe(client: &Client) -> String {
    format!(
        "id={} addr={} name={} age={} db={} user=default resp={} lib-name={} lib-ver={}\n",
        client.id,
        client.peer,
        client.name.borrow(),
        client.connected.elapsed().as_secs(),
        client.database.get(),
        if client.resp3.get() { 3 } else { 2 },
        client.library_name.borrow(),
        client.library_version.borrow(),
    )
}
