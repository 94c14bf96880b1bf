//! The broker's lease routes.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use memtrade_wire::handshake::random_bytes;
use serde::Deserialize;
use serde_json::Value;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::model::{Lease, Report};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, because a program that is exiting waits for it, and the lease expires anyway.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
const LONG_POLL: Duration = Duration::from_secs(25);
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

#[derive(Debug, Clone, thiserror::Error)]
pub enum LeaseError {
    #[error("{detail}")]
    Refused { status: u16, code: String, detail: String, constraint: Option<String> },
    #[error("{0}")]
    Unreachable(String),
}

#[derive(Deserialize)]
struct Problem {
    code: String,
    detail: String,
    constraint: Option<String>,
}

pub struct Broker {
    agent: ureq::Agent,
    url: String,
    authorization: String,
}

impl Broker {
    pub fn new(url: &str, token: &str) -> Self {
        let mut config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_age(Duration::from_secs(2))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build());
        if is_loopback(url) {
            config = config.proxy(None);
        }
        Self {
            agent: config.build().new_agent(),
            url: url.trim_end_matches('/').to_owned(),
            authorization: format!("Bearer {token}"),
        }
    }

    /// Calls with the same `key` take one lease between them.
    pub(crate) fn create(&self, request: &Value, key: &str) -> Result<Lease, LeaseError> {
        self.call_once(key, Method::POST, "", request.to_string(), CALL_TIMEOUT)
    }

    /// Returns when the lease changes, or unchanged after a while.
    pub(crate) fn watch(&self, lease: &Lease) -> Result<Lease, LeaseError> {
        let (id, version, wait) = (&lease.id, lease.version, LONG_POLL.as_secs());
        let path = format!("/{id}?after_version={version}&wait_seconds={wait}");
        self.call(Method::GET, &path, String::new(), LONG_POLL + CALL_TIMEOUT)
    }

    pub(crate) fn update(&self, id: &str, change: &Value) -> Result<Lease, LeaseError> {
        self.call(Method::PATCH, &format!("/{id}"), change.to_string(), CALL_TIMEOUT)
    }

    pub(crate) fn report(&self, id: &str, report: &Report) -> Result<Lease, LeaseError> {
        let body = serde_json::json!(report).to_string();
        self.call(Method::POST, &format!("/{id}/reports"), body, CALL_TIMEOUT)
    }

    pub(crate) fn release(&self, id: &str) -> Result<Lease, LeaseError> {
        self.call(Method::DELETE, &format!("/{id}"), String::new(), RELEASE_TIMEOUT)
    }

    fn call(
        &self,
        method: Method,
        path: &str,
        body: String,
        timeout: Duration,
    ) -> Result<Lease, LeaseError> {
        self.call_once(&new_idempotency_key(), method, path, body, timeout)
    }

    /// All attempts share the idempotency key, so a write that lost its reply happens once.
    fn call_once(
        &self,
        key: &str,
        method: Method,
        path: &str,
        body: String,
        timeout: Duration,
    ) -> Result<Lease, LeaseError> {
        let deadline = Instant::now() + timeout;
        let request = Request::builder()
            .method(method)
            .uri(format!("{}/v1/leases{path}", self.url))
            .header("Authorization", &self.authorization)
            .header("Content-Type", "application/json")
            .header("Idempotency-Key", key)
            .body(body)
            .map_err(|error| self.no_answer(&error))?;
        for pause in RETRY_PAUSES {
            match self.send(request.clone(), deadline) {
                Err(LeaseError::Unreachable(_)) if Instant::now() + pause < deadline => {
                    thread::sleep(pause);
                }
                outcome => return outcome,
            }
        }
        self.send(request, deadline)
    }

    fn send(&self, request: Request<String>, deadline: Instant) -> Result<Lease, LeaseError> {
        let remaining = deadline.saturating_duration_since(Instant::now());
        let request = self.agent.configure_request(request).timeout_global(Some(remaining)).build();
        let mut response = self.agent.run(request).map_err(|error| self.no_answer(&error))?;
        let body = response.body_mut().read_to_vec().map_err(|error| self.no_answer(&error))?;
        let status = response.status();
        let not_a_broker = |_| {
            let url = &self.url;
            LeaseError::Unreachable(format!(
                "{url} answered {status}, but not as a Memtrade broker does; check the URL"
            ))
        };
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(not_a_broker);
        }
        let Problem { code, detail, constraint } =
            serde_json::from_slice(&body).map_err(not_a_broker)?;
        Err(match status.as_u16() {
            429 | 500.. => {
                LeaseError::Unreachable(format!("the broker cannot serve just now: {detail}"))
            }
            status => LeaseError::Refused { status, code, detail, constraint },
        })
    }

    fn no_answer(&self, cause: &dyn std::error::Error) -> LeaseError {
        LeaseError::Unreachable(format!(
            "no answer from the broker at {} ({cause}); \
             check the URL, or start a local market with `memtrade up`",
            self.url
        ))
    }
}

pub(crate) fn new_idempotency_key() -> String {
    hex::encode(random_bytes::<16>())
}

fn is_loopback(url: &str) -> bool {
    let uri = url.parse::<Uri>().unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_loopback_urls_bypass_a_proxy() {
        for url in ["http://127.0.0.1:8470", "http://localhost", "https://[::1]:1/market"] {
            assert!(is_loopback(url), "{url}");
        }
        for url in ["http://broker.example", "http://localhost.example", "not a url"] {
            assert!(!is_loopback(url), "{url}");
        }
    }
}
