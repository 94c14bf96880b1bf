//! Just enough generic netlink to give commands to one kernel driver.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::protocol::field;

const TIMEOUT: Duration = Duration::from_secs(60);
const MESSAGE_HEADER_BYTES: usize = 16;
const COMMAND_HEADER_BYTES: usize = 4;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const VERSION: u8 = 1;

pub struct Family {
    socket: Socket,
    id: u16,
}

impl Family {
    /// `NotFound` if the driver is not loaded.
    pub fn find(name: &std::ffi::CStr) -> io::Result<Self> {
        let protocol = Protocol::from(libc::NETLINK_GENERIC);
        let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let control = Self { socket, id: libc::GENL_ID_CTRL as u16 };
        let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, name.to_bytes_with_nul());
        let reply = control.call(libc::CTRL_CMD_GETFAMILY as u8, &[name])?;
        let id = u16::from_ne_bytes(find_attribute(&reply, libc::CTRL_ATTR_FAMILY_ID as u16)?);
        Ok(Self { id, ..control })
    }

    /// Returns the attributes of the reply, if there is one.
    pub fn call(&self, command: u8, attributes: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let body = [vec![command, VERSION, 0, 0], attributes.concat()].concat();
        let length = ((MESSAGE_HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes();
        let sequence_and_port = [0; 8];
        let message = [&length[..], &self.id.to_ne_bytes(), &flags, &sequence_and_port, &body];
        (&self.socket).write_all(&message.concat())?;
        let (mut reply, mut buffer) = (Vec::new(), vec![0; 8192]);
        loop {
            let received = (&self.socket).read(&mut buffer)?;
            let body = buffer[..received].get(MESSAGE_HEADER_BYTES..);
            let (head, rest) = body
                .and_then(<[u8]>::split_first_chunk::<COMMAND_HEADER_BYTES>)
                .ok_or(ErrorKind::InvalidData)?;
            // The acknowledgement comes last, as an error message whose number may be zero.
            if i32::from(u16::from_ne_bytes(field(&buffer, 4))) == libc::NLMSG_ERROR {
                return match i32::from_ne_bytes(*head) {
                    0 => Ok(reply),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            reply = rest.to_vec();
        }
    }
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = ATTRIBUTE_HEADER_BYTES + value.len();
    let mut encoded = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(length.next_multiple_of(4), 0);
    encoded
}

pub fn nested(kind: u16, inner: &[u8]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, inner)
}

pub fn find_attribute<const N: usize>(mut attributes: &[u8], kind: u16) -> io::Result<[u8; N]> {
    while attributes.len() >= ATTRIBUTE_HEADER_BYTES + N {
        if u16::from_ne_bytes(field(attributes, 2)) == kind {
            return Ok(field(attributes, ATTRIBUTE_HEADER_BYTES));
        }
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)));
        let next = length.max(ATTRIBUTE_HEADER_BYTES).next_multiple_of(4);
        attributes = attributes.get(next..).unwrap_or_default();
    }
    Err(io::Error::other("the kernel's reply is incomplete"))
}
