//! Serves `GET /metrics` from a few threads of its own, one short request to a connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::metrics::Metrics;

/// Further connections wait in the kernel's queue.
const THREADS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub fn start(listener: TcpListener, metrics: &Arc<Metrics>) -> io::Result<()> {
    let listener = Arc::new(listener);
    for _ in 0..THREADS {
        let (listener, metrics) = (listener.clone(), metrics.clone());
        thread::Builder::new().name("memtrade-scrape".into()).spawn(move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) => drop(answer(stream, TIMEOUT, || metrics.render())),
                    // Descriptors may have run out.
                    Err(_) => thread::sleep(ACCEPT_PAUSE),
                }
            }
        })?;
    }
    Ok(())
}

enum Asked {
    Page,
    Head,
    Refusal(&'static str),
}

fn answer(mut stream: TcpStream, timeout: Duration, page: impl Fn() -> String) -> io::Result<()> {
    let asked = read_request(&mut stream, Instant::now() + timeout)?;
    let (status, body) = match asked {
        Asked::Page | Asked::Head => ("200 OK", page()),
        Asked::Refusal(status) => (status, "This port serves GET /metrics.\n".to_owned()),
    };
    let mut reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if !matches!(asked, Asked::Head) {
        reply += &body;
    }
    stream.set_write_timeout(Some(timeout))?;
    stream.write_all(reply.as_bytes())
}

fn read_request(stream: &mut TcpStream, deadline: Instant) -> io::Result<Asked> {
    let (mut input, mut filled) = ([0; MAX_REQUEST_BYTES], 0);
    while filled < input.len() {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut input[filled..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
        if let Some(asked) = parse(&input[..filled]) {
            return Ok(asked);
        }
    }
    Ok(Asked::Refusal("431 Request Header Fields Too Large"))
}

/// None while the request is incomplete.
fn parse(input: &[u8]) -> Option<Asked> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(input) {
        Ok(httparse::Status::Partial) => None,
        Err(_) => Some(Asked::Refusal("400 Bad Request")),
        Ok(_) => Some(match (request.method?, request.path?.split('?').next()?) {
            ("GET", "/metrics") => Asked::Page,
            ("HEAD", "/metrics") => Asked::Head,
            (_, "/metrics") => Asked::Refusal("405 Method Not Allowed"),
            _ => Asked::Refusal("404 Not Found"),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exchange(request: &[u8], timeout: Duration) -> io::Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut client = TcpStream::connect(listener.local_addr()?)?;
        client.write_all(request)?;
        answer(listener.accept()?.0, timeout, || "up 1\n".into())?;
        io::read_to_string(client)
    }

    #[test]
    fn each_request_gets_its_status() {
        let endless = format!("GET /{}", "a".repeat(MAX_REQUEST_BYTES - 5));
        for (request, status, has_page) in [
            ("GET /metrics?a=b HTTP/1.1\r\nHost: a\r\n\r\n", "200", true),
            ("HEAD /metrics HTTP/1.0\r\n\r\n", "200", false),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405", false),
            ("GET / HTTP/1.1\r\n\r\n", "404", false),
            ("*1\r\n$4\r\nPING\r\n", "400", false),
            (&endless, "431", false),
        ] {
            let reply = exchange(request.as_bytes(), Duration::from_secs(60)).unwrap();
            assert_eq!((&reply[9..12], reply.ends_with("\r\n\r\nup 1\n")), (status, has_page));
        }
    }

    #[test]
    fn an_unfinished_request_meets_the_deadline() {
        let error = exchange(b"GET /metr", Duration::from_millis(20)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut), "{error}");
    }
}
