//! Accepts connections and authenticates them.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use memtrade_wire::frame::MAX_DATA_BYTES;
use memtrade_wire::handshake::{self, Hello, Nonce, Prover, Welcome};
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::grant::Grant;
use crate::store::Store;

const MAX_STRANGERS: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A consumer that reads none of its replies for this long is dropped.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
pub const STACK_BYTES: usize = 256 << 10;

/// The connections that have not proved anything yet, oldest first.
#[derive(Default)]
struct Strangers(Mutex<VecDeque<Arc<TcpStream>>>);

impl Strangers {
    /// When full, the oldest goes. Refusing the newest would let idlers lock everyone out.
    fn add(&self, stream: &Arc<TcpStream>) {
        let mut waiting = self.0.lock();
        waiting.push_back(Arc::clone(stream));
        if waiting.len() > MAX_STRANGERS
            && let Some(oldest) = waiting.pop_front()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
    }

    fn remove(&self, stream: &Arc<TcpStream>) {
        self.0.lock().retain(|other| !Arc::ptr_eq(other, stream));
    }
}

pub fn run(socket: &TcpListener, store: &Arc<Store>) {
    let strangers = Arc::new(Strangers::default());
    loop {
        let Ok((stream, _)) = socket.accept() else {
            // Probably out of descriptors, which only time can mend.
            thread::sleep(Duration::from_millis(20));
            continue;
        };
        let stream = Arc::new(stream);
        strangers.add(&stream);
        let work = {
            let (stream, strangers, store) = (stream.clone(), strangers.clone(), store.clone());
            move || drop(serve(&stream, &strangers, &store))
        };
        let builder = thread::Builder::new().name("connection".into()).stack_size(STACK_BYTES);
        if builder.spawn(work).is_err() {
            strangers.remove(&stream);
        }
    }
}

fn serve(stream: &Arc<TcpStream>, strangers: &Strangers, store: &Store) -> io::Result<()> {
    let proven = tune(stream).and_then(|()| authenticate(stream, store));
    strangers.remove(stream);
    let mut socket = &**stream;
    let Some((grant, hello, challenge)) = proven? else {
        return socket.write_all(&Welcome::Refused.encode());
    };
    if let Err(refusal) = grant.join(stream, hello.write_epoch) {
        return socket.write_all(&refusal.encode());
    }
    let incarnation = grant.incarnation;
    let prover = Prover::Producer { incarnation };
    let proof = handshake::prove(&grant.secret, prover, &hello, &challenge);
    let conversation = grant.fast_access.converse(hello.write_epoch);
    let outcome =
        socket.write_all(&Welcome::Accepted { incarnation, proof }.encode()).and_then(|()| {
            Connection::new(stream, store, &grant, &conversation, hello.write_epoch)?.serve()
        });
    conversation.end();
    grant.leave(stream);
    outcome
}

fn authenticate(
    mut stream: &TcpStream,
    store: &Store,
) -> io::Result<Option<(Arc<Grant>, Hello, Nonce)>> {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    if let Err(error) = handshake::check_preamble(&receive(stream, deadline)?) {
        // Our preamble lets a consumer of another version say which side to upgrade.
        stream.write_all(&handshake::preamble())?;
        stream.shutdown(Shutdown::Write)?;
        // Closing with its hello unread would reset the connection and lose that.
        receive::<{ Hello::BYTES }>(stream, deadline)?;
        return Err(io::Error::other(error));
    }
    let hello = Hello::decode(&receive(stream, deadline)?).map_err(io::Error::other)?;
    let challenge: Nonce = handshake::random_bytes();
    stream.write_all(&[&handshake::preamble()[..], &challenge].concat())?;
    let proof = receive(stream, deadline)?;
    stream.set_read_timeout(None)?;
    let grant = store.grant(&hello.grant_id);
    // An unknown grant is checked too, so that it takes as long to refuse as a wrong proof.
    let secret = grant.as_ref().map_or(&challenge[..], |grant| &grant.secret);
    let proven = handshake::verify(secret, Prover::Consumer, &hello, &challenge, &proof);
    Ok(grant.filter(|_| proven).map(|grant| (grant, hello, challenge)))
}

/// One deadline covers all reads, so sending a byte at a time buys nothing.
fn receive<const N: usize>(mut stream: &TcpStream, deadline: Instant) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        // A timeout of zero is refused, which ends the handshake as it should.
        stream.set_read_timeout(Some(deadline.duration_since(Instant::now())))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}

pub fn tune(stream: &TcpStream) -> io::Result<()> {
    let options = [
        // A consumer whose machine vanished frees its connections within a minute.
        (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
        (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, 30),
        (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, 10),
        (libc::IPPROTO_TCP, libc::TCP_KEEPCNT, 3),
        // Bounds the replies that the kernel queues for a consumer that is not reading.
        (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, MAX_DATA_BYTES as libc::c_int),
    ];
    for (level, name, value) in options {
        let length = size_of::<libc::c_int>() as libc::socklen_t;
        let value: *const libc::c_int = &value;
        // SAFETY: the socket is open, and `value` points to an int that outlives the call.
        unsafe { libc::setsockopt(stream.as_raw_fd(), level, name, value.cast(), length) };
    }
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(SEND_TIMEOUT))
}
