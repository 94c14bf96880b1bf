//! The numbers and the fixed-size messages of the NBD protocol. Everything is big-endian.

use memtrade_pages::PageError;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
pub const REQUEST_BYTES: usize = 28;
pub const REPLY_BYTES: usize = 16;

const HAS_FLAGS: u16 = 1 << 0;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
const CAN_MULTI_CONN: u16 = 1 << 8;
const SEND_FAST_ZERO: u16 = 1 << 11;
pub const TRANSMISSION_FLAGS: u16 = HAS_FLAGS
    | SEND_FLUSH
    | SEND_FUA
    | SEND_TRIM
    | SEND_WRITE_ZEROES
    | CAN_MULTI_CONN
    | SEND_FAST_ZERO;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_FAST_ZERO: u16 = 1 << 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Errno {
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    Shutdown = 108,
}

impl From<PageError> for Errno {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Lost | PageError::Unreachable => Self::Io,
            PageError::Full => Self::NoSpace,
            PageError::Closed => Self::Shutdown,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub command: Command,
    flags: u16,
    cookie: [u8; 8],
    pub offset: u64,
    pub length: usize,
}

impl Request {
    /// None if this is not a request, after which nothing more can be understood.
    pub fn parse(header: &[u8; REQUEST_BYTES]) -> Option<Self> {
        let command = match u16::from_be_bytes(field(header, 6)) {
            0 => Command::Read,
            1 => Command::Write,
            2 => Command::Disconnect,
            3 => Command::Flush,
            4 => Command::Trim,
            6 => Command::WriteZeroes,
            _ => Command::Unknown,
        };
        (u32::from_be_bytes(field(header, 0)) == REQUEST_MAGIC).then(|| Self {
            command,
            flags: u16::from_be_bytes(field(header, 4)),
            cookie: field(header, 8),
            offset: u64::from_be_bytes(field(header, 16)),
            length: u32::from_be_bytes(field(header, 24)) as usize,
        })
    }

    pub fn payload_bytes(&self) -> usize {
        if self.command == Command::Write { self.length } else { 0 }
    }

    /// Whether the reply must wait until producers have acknowledged what was written.
    pub fn needs_flush(&self) -> bool {
        self.command == Command::Flush
            || (self.flags & FLAG_FUA != 0 && self.command != Command::Read)
    }

    pub fn check(&self, size_bytes: u64, max_payload_bytes: usize) -> Result<(), Errno> {
        let known_flags = match self.command {
            Command::WriteZeroes => FLAG_FUA | FLAG_NO_HOLE | FLAG_FAST_ZERO,
            _ => FLAG_FUA,
        };
        let fits = self.offset.checked_add(self.length as u64).is_some_and(|end| end <= size_bytes);
        match self.command {
            _ if self.flags & !known_flags != 0 => Err(Errno::Invalid),
            Command::Unknown => Err(Errno::Invalid),
            Command::Read | Command::Write if self.length > max_payload_bytes => {
                Err(Errno::Invalid)
            }
            Command::Write | Command::WriteZeroes if !fits => Err(Errno::NoSpace),
            Command::Read | Command::Trim if !fits => Err(Errno::Invalid),
            _ => Ok(()),
        }
    }

    pub fn reply(&self, outcome: Result<(), Errno>) -> [u8; REPLY_BYTES] {
        let error = outcome.err().map_or(0, |error| error as u32);
        let mut reply = [0; REPLY_BYTES];
        reply[..4].copy_from_slice(&SIMPLE_REPLY_MAGIC.to_be_bytes());
        reply[4..8].copy_from_slice(&error.to_be_bytes());
        reply[8..].copy_from_slice(&self.cookie);
        reply
    }
}

/// The `N` bytes at `start`, which the caller knows to be there.
pub fn field<const N: usize>(message: &[u8], start: usize) -> [u8; N] {
    *message[start..].first_chunk().expect("the field lies within the message")
}
