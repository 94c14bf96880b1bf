//! Where a token may be sent, and whose certificates are trusted.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::CertificateError;
use serde::Deserialize;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

#[derive(Deserialize)]
pub struct Access {
    pub url: String,
    pub token: String,
    /// Whether the token may cross a network in the clear.
    #[serde(default)]
    pub allow_http: bool,
    /// The authorities to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
}

impl Access {
    /// Connects to nothing.
    pub(crate) fn agent(&self) -> Result<ureq::Agent, String> {
        let uri = checked_uri(&self.url, self.allow_http)?;
        let roots = match &self.ca_file {
            Some(path) if uri.scheme_str() == Some("https") => read_authorities(path)?,
            _ => RootCerts::PlatformVerifier,
        };
        let mut config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_age(Duration::from_secs(2))
            .tls_config(TlsConfig::builder().root_certs(roots).build());
        if is_loopback(&uri) {
            config = config.proxy(None);
        }
        Ok(config.build().new_agent())
    }
}

fn checked_uri(url: &str, allow_http: bool) -> Result<Uri, String> {
    // Not repeated in the message, since it may hold a password.
    if url.contains('@') {
        return Err("the broker URL takes no user or password; set MEMTRADE_TOKEN instead".into());
    }
    let uri = url.parse::<Uri>().unwrap_or_default();
    match uri.scheme_str() {
        Some("https") => Ok(uri),
        Some("http") if allow_http || is_loopback(&uri) => Ok(uri),
        Some("http") => Err(format!(
            "refusing to send a token to {url} over plain HTTP; use https://, \
             or set MEMTRADE_ALLOW_HTTP=true on a network that you trust"
        )),
        _ => Err(format!("{url:?} is not a broker URL; write one like https://broker:8470")),
    }
}

/// Judged by spelling alone. A resolver may send any name but `localhost` elsewhere.
fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}

fn read_authorities(path: &Path) -> Result<RootCerts, String> {
    let name = path.display();
    let pem = fs::read(path).map_err(|error| format!("cannot read ca_file {name}: {error}"))?;
    let items = parse_pem(&pem).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    let certificates: Vec<_> = (items.into_iter())
        .filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None })
        .collect();
    if certificates.is_empty() {
        return Err(format!("ca_file {name} is not a file of PEM certificates"));
    }
    Ok(certificates.into())
}

/// What to tell the user, if `error` is a failure of TLS that another try would not mend.
pub(crate) fn distrust(url: &str, error: &ureq::Error) -> Option<String> {
    let cause = match error {
        ureq::Error::Rustls(cause) => cause,
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref()?,
        _ => return None,
    };
    let reason = match cause {
        rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            return Some(format!("{url} does not speak TLS; check the scheme and the port"));
        }
        // What `openssl req -x509` makes by default. OpenSSL accepts it, and rustls does not.
        rustls::Error::InvalidCertificate(CertificateError::Other(other))
            if other.to_string().contains("CaUsedAsEndEntity") =>
        {
            return Some(format!(
                "the certificate of {url} is an authority's, not a server's; \
                 issue it with basicConstraints=CA:FALSE"
            ));
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "unknown issuer".to_owned()
        }
        rustls::Error::InvalidCertificate(reason) => reason.to_string(),
        // The system has no authorities at all, as in a bare container.
        rustls::Error::General(reason) => reason.clone(),
        _ => return None,
    };
    Some(format!(
        "the certificate of {url} is not trusted ({reason}); \
         check the URL, or set MEMTRADE_CA_FILE to the authority that signed it"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_loopback_unless_allowed() {
        for host in ["127.0.0.1:8470", "127.8.9.1", "LocalHost", "[::1]:1/a", "[::ffff:127.0.0.1]"]
        {
            assert!(checked_uri(&format!("http://{host}"), false).is_ok(), "{host}");
        }
        let names = ["localhost.example", "a.localhost", "localhost.", "127.0.0.1.example"];
        for host in names.into_iter().chain(["192.0.2.1", "0.0.0.0", "[::]", "[::ffff:192.0.2.1]"])
        {
            for url in [format!("http://{host}"), format!("HTTP://{host}")] {
                assert!(checked_uri(&url, false).unwrap_err().contains("MEMTRADE_ALLOW_HTTP"));
                assert!(checked_uri(&url, true).is_ok(), "{url}");
            }
            assert!(checked_uri(&format!("https://{host}"), false).is_ok(), "{host}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in ["", "localhost:8470", "ftp://localhost", "http://localhost:hush@a.example"] {
            let complaint = checked_uri(url, true).unwrap_err();
            assert!(complaint.contains("broker URL") && !complaint.contains("hush"), "{complaint}");
        }
    }

    #[test]
    fn a_ca_file_must_hold_certificates() {
        let complaint = |path: &str| read_authorities(Path::new(path)).unwrap_err();
        assert!(complaint("Cargo.toml").contains("not a file of PEM certificates"));
        assert!(complaint("missing.pem").contains("cannot read ca_file missing.pem"));
    }
}
