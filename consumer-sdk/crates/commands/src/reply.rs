//! Writes replies in RESP2 or RESP3, straight into a connection's buffer.

use crate::error::{Error, Result};
use crate::parser::MAX_BULK_BYTES;

/// Without a bound, a short `MGET` that repeats one large key would exhaust memory.
const MAX_REPLY_BYTES: usize = MAX_BULK_BYTES;

pub struct Reply<'a> {
    pub out: &'a mut Vec<u8>,
    pub resp3: bool,
    start: usize,
}

impl<'a> Reply<'a> {
    pub fn new(out: &'a mut Vec<u8>, resp3: bool) -> Self {
        Self { start: out.len(), out, resp3 }
    }

    pub fn ok(&mut self) {
        self.status("OK");
    }

    pub fn status(&mut self, text: &str) {
        self.out.push(b'+');
        self.line(text.as_bytes());
    }

    pub fn integer(&mut self, number: impl itoa::Integer) {
        self.header(b':', number);
    }

    pub fn flag(&mut self, flag: bool) {
        self.integer(u8::from(flag));
    }

    pub fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.out.reserve(bytes.len() + 16);
        self.header(b'$', bytes.len());
        self.line(bytes);
    }

    /// Stored data or a null, unless the whole reply would grow too large.
    pub fn value(&mut self, value: Option<&[u8]>) -> Result {
        match value {
            Some(bytes) => {
                self.check_room(bytes.len())?;
                self.bulk(bytes);
            }
            None => self.null(),
        }
        Ok(())
    }

    pub fn written_bytes(&self) -> usize {
        self.out.len() - self.start
    }

    pub fn check_room(&self, more_bytes: usize) -> Result {
        if self.written_bytes() + more_bytes > MAX_REPLY_BYTES {
            return Err(Error::new("the reply would exceed 512 MiB; ask for less at a time"));
        }
        Ok(())
    }

    /// Text for people, which RESP3 marks as such.
    pub fn text(&mut self, text: &str) {
        if !self.resp3 {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        self.out.extend_from_slice(b"txt:");
        self.line(text.as_bytes());
    }

    pub fn null(&mut self) {
        self.line(if self.resp3 { b"_" } else { b"$-1" });
    }

    pub fn null_array(&mut self) {
        self.line(if self.resp3 { b"_" } else { b"*-1" });
    }

    pub fn array(&mut self, length: usize) {
        self.header(b'*', length);
    }

    pub fn set(&mut self, length: usize) {
        self.header(if self.resp3 { b'~' } else { b'*' }, length);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(pairs * 2) }
    }

    fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        self.out.push(kind);
        self.line(itoa::Buffer::new().format(number).as_bytes());
    }

    fn line(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
        self.out.extend_from_slice(b"\r\n");
    }
}
