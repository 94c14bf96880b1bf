//! NBD's fixed newstyle negotiation. There is one export, which answers to any name.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use memtrade_pages::PAGE_BYTES;

use crate::export::Export;
use crate::protocol::{TRANSMISSION_FLAGS, field};

/// For the whole negotiation, so that a silent client does not keep its place.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Twice the longest name that the protocol allows.
const MAX_OPTION_BYTES: u32 = 8192;

const GREETING_MAGIC: &[u8; 8] = b"NBDMAGIC";
const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;
const PADDING: [u8; 124] = [0; 124];

const OPTION_EXPORT_NAME: u32 = 1;
const OPTION_ABORT: u32 = 2;
const OPTION_LIST: u32 = 3;
const OPTION_INFO: u32 = 6;
const OPTION_GO: u32 = 7;

const REPLY_ACK: u32 = 1;
const REPLY_SERVER: u32 = 2;
const REPLY_INFO: u32 = 3;
const ERROR_UNSUPPORTED: u32 = 1 << 31 | 1;
const ERROR_INVALID: u32 = 1 << 31 | 3;
const ERROR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

/// True if the client goes on to send requests.
pub fn negotiate(stream: &UnixStream, export: &Export) -> io::Result<bool> {
    let mut client = Client { stream, deadline: Instant::now() + TIMEOUT };
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    client.send(&[GREETING_MAGIC, OPTION_MAGIC, &offered.to_be_bytes()])?;
    let accepted = u32::from_be_bytes(client.receive()?);
    if accepted & !u32::from(offered) != 0 {
        return Ok(false);
    }
    let padding = if accepted & u32::from(NO_ZEROES) == 0 { &PADDING[..] } else { &[] };
    let goes_on = answer_options(&mut client, export, padding)?;
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(None)?;
    Ok(goes_on)
}

fn answer_options(client: &mut Client, export: &Export, padding: &[u8]) -> io::Result<bool> {
    let (size, flags) = (export.size_bytes().to_be_bytes(), TRANSMISSION_FLAGS.to_be_bytes());
    loop {
        if client.receive()? != *OPTION_MAGIC {
            return Ok(false);
        }
        let option = u32::from_be_bytes(client.receive()?);
        match (option, client.receive_option_data()?) {
            // This option has no way to report an error.
            (OPTION_EXPORT_NAME, None) => return Ok(false),
            (OPTION_EXPORT_NAME, Some(_)) => {
                client.send(&[&size, &flags, padding])?;
                return Ok(true);
            }
            (OPTION_ABORT, _) => {
                client.reply(option, REPLY_ACK, &[])?;
                return Ok(false);
            }
            (OPTION_LIST, Some(data)) if data.is_empty() => {
                client.reply(option, REPLY_SERVER, &[&0_u32.to_be_bytes()])?;
                client.reply(option, REPLY_ACK, &[])?;
            }
            (OPTION_INFO | OPTION_GO, Some(data)) if is_info_request(&data) => {
                client.reply(option, REPLY_INFO, &[&INFO_EXPORT.to_be_bytes(), &size, &flags])?;
                let [least, best, most] =
                    [1, PAGE_BYTES, export.max_payload_bytes].map(|n| (n as u32).to_be_bytes());
                let kind = INFO_BLOCK_SIZE.to_be_bytes();
                client.reply(option, REPLY_INFO, &[&kind, &least, &best, &most])?;
                client.reply(option, REPLY_ACK, &[])?;
                if option == OPTION_GO {
                    return Ok(true);
                }
            }
            (OPTION_INFO | OPTION_GO, None) => client.reply(option, ERROR_TOO_BIG, &[])?,
            (OPTION_LIST | OPTION_INFO | OPTION_GO, _) => {
                client.reply(option, ERROR_INVALID, &[])?;
            }
            _ => client.reply(option, ERROR_UNSUPPORTED, &[])?,
        }
    }
}

/// A counted name, then a counted list of 16-bit questions, and nothing more.
fn is_info_request(data: &[u8]) -> bool {
    let after_name = data
        .split_first_chunk()
        .and_then(|(name_bytes, rest)| rest.get(u32::from_be_bytes(*name_bytes) as usize..));
    after_name.is_some_and(|rest| {
        rest.len() >= 2 && rest.len() - 2 == 2 * usize::from(u16::from_be_bytes(field(rest, 0)))
    })
}

struct Client<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
}

impl Client<'_> {
    fn time_left(&self) -> io::Result<Duration> {
        self.deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut.into())
    }

    fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// None if there was too much to keep.
    fn receive_option_data(&mut self) -> io::Result<Option<Vec<u8>>> {
        let length = u32::from_be_bytes(self.receive()?);
        if length > MAX_OPTION_BYTES {
            io::copy(&mut self.take(length.into()), &mut io::sink())?;
            return Ok(None);
        }
        let mut data = vec![0; length as usize];
        self.read_exact(&mut data)?;
        Ok(Some(data))
    }

    fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write_all(&parts.concat())
    }

    fn reply(&mut self, option: u32, kind: u32, parts: &[&[u8]]) -> io::Result<()> {
        let data = parts.concat();
        let [option, kind, length] = [option, kind, data.len() as u32].map(u32::to_be_bytes);
        self.send(&[&OPTION_REPLY_MAGIC.to_be_bytes(), &option, &kind, &length, &data])
    }
}

impl Read for Client<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        self.stream.read(buffer)
    }
}
