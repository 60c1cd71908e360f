//! Checks when certificates expire. Certificate authorities are excluded, because rustls ignores their dates.

use std::{net::SocketAddr, path::Path, time::Duration};

use hyper_rustls::MaybeHttpsStream;
use jiff::{SignedDuration, Timestamp};
use net::tls::ClientTls;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tower::{BoxError, ServiceExt};

use crate::client::HostConnector;

/// cert-manager renews 30 days ahead by default, so less validity than this means that a renewal was missed.
const MIN_REMAINING_VALIDITY: SignedDuration = SignedDuration::from_hours(14 * 24);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const RENEWAL_ADVICE: &str = "raise tls.generation and run `helm upgrade`, or have its issuer renew it";

/// Checks `tls.crt` in `directory`. Both variants of the result hold the message for the user.
pub(super) fn check_worker_expiry(directory: &Path) -> Result<String, String> {
    let chain = CertificateDer::pem_file_iter(directory.join("tls.crt")).and_then(Iterator::collect);
    check_chain_expiry(chain.map_err(Into::into))
}

/// Checks the certificate that the host at `address` presents, with a result like that of [`check_worker_expiry`].
pub(super) async fn check_host_expiry(address: SocketAddr, tls: &ClientTls) -> Result<String, String> {
    check_chain_expiry(fetch_host_chain(address, tls).await)
}

async fn fetch_host_chain(address: SocketAddr, tls: &ClientTls) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let connect_future = HostConnector::new(Some(tls.clone())).oneshot(format!("https://{address}").parse()?);
    Ok(match tokio::time::timeout(HANDSHAKE_TIMEOUT, connect_future).await?? {
        MaybeHttpsStream::Https(stream) => stream.inner().get_ref().1.peer_certificates().unwrap_or(&[]).to_vec(),
        MaybeHttpsStream::Http(_) => Vec::new(),
    })
}

fn check_chain_expiry(chain: Result<Vec<CertificateDer>, BoxError>) -> Result<String, String> {
    let chain = chain.map_err(|error| format!("cannot read it: {error}"))?;
    let expiry = chain.iter().filter_map(parse_expiry).min().ok_or("cannot read its expiry date")?;
    match expiry.duration_since(Timestamp::now()) {
        remaining_validity if remaining_validity.is_negative() => Err(format!("expired at {expiry}: {RENEWAL_ADVICE}")),
        remaining_validity if remaining_validity < MIN_REMAINING_VALIDITY => {
            Err(format!("expires soon, at {expiry}: {RENEWAL_ADVICE}"))
        }
        _ => Ok(format!("valid until {expiry}")),
    }
}

fn parse_expiry(certificate: &CertificateDer) -> Option<Timestamp> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    // X.509's date for "no expiry", 9999-12-31, is a day past `Timestamp::MAX`.
    Some(Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX))
}
