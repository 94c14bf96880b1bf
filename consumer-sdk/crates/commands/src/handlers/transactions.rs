//! `MULTI` and its companions.

use super::{Args, Call};
use crate::database::stored_key;
use crate::error::{Error, Result};
use crate::transaction::Transaction;

pub fn multi(call: &mut Call, _: Args) -> Result {
    if call.state.transaction.is_some() {
        return Err(Error::new("MULTI calls can not be nested"));
    }
    call.state.transaction = Some(Transaction::default());
    call.reply.ok();
    Ok(())
}

pub fn exec(call: &mut Call, _: Args) -> Result {
    let transaction =
        call.state.transaction.take().ok_or_else(|| Error::new("EXEC without MULTI"))?;
    let watched = &call.db.server.watched;
    let lost_race = call.state.watches.any_changed(watched, call.db.keyspace);
    call.state.watches.clear(watched);
    if transaction.is_doomed {
        return Err(Error::coded("EXECABORT", "Transaction discarded because of previous errors."));
    }
    if lost_race {
        call.reply.null_array();
        return Ok(());
    }
    call.reply.array(transaction.len());
    transaction.for_each(|command, args| match call.reply.check_room(0) {
        // Writes still run, since a transaction is all or nothing. Their replies are short.
        Err(error) if !command.has_flag("write") && command.name != "select" => {
            error.write(call.reply.out);
        }
        _ => {
            call.db.keyspace.start_queued_command(call.reply.written_bytes());
            call.run(command, args);
        }
    });
    Ok(())
}

pub fn discard(call: &mut Call, _: Args) -> Result {
    if call.state.transaction.is_none() {
        return Err(Error::new("DISCARD without MULTI"));
    }
    call.state.end_transaction(call.db.server);
    call.reply.ok();
    Ok(())
}

pub fn watch(call: &mut Call, args: Args) -> Result {
    if call.state.transaction.is_some() {
        return Err(Error::new("WATCH inside MULTI is not allowed"));
    }
    for key in &args[1..] {
        let key = stored_key(call.db.number, key);
        call.state.watches.add(&call.db.server.watched, call.db.keyspace, &key)?;
    }
    call.reply.ok();
    Ok(())
}

pub fn unwatch(call: &mut Call, _: Args) -> Result {
    call.state.watches.clear(&call.db.server.watched);
    call.reply.ok();
    Ok(())
}
