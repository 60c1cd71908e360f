//! Ephemeral certificates for a worker and its hosts.

use crate::error::Error;
use codec::ErrorCode;
use net::tls::{HOST_NAME, TlsFiles};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};

/// Both sides of mutual TLS. Each has its own certificate authority, so a host's certificate is not valid as a
/// worker's. The keys of the certificate authorities are discarded.
pub struct Certificates {
    /// A host's TLS directory.
    pub host: TlsFiles,
    /// A worker's TLS directory.
    pub worker: TlsFiles,
}

impl Certificates {
    /// Generates a new pair.
    pub fn generate() -> Result<Self, Error> {
        let convert_error =
            |error| Error::permanent(ErrorCode::CertificateFailed, format!("could not make a certificate: {error}"));
        let mut host = issue_certificate(HOST_NAME, ExtendedKeyUsagePurpose::ServerAuth).map_err(convert_error)?;
        let mut worker = issue_certificate("worker", ExtendedKeyUsagePurpose::ClientAuth).map_err(convert_error)?;
        std::mem::swap(&mut host.peer_ca, &mut worker.peer_ca);
        Ok(Self { host, worker })
    }
}

/// Issues a certificate from a new certificate authority. The caller moves `peer_ca`, its issuer, to the peer.
fn issue_certificate(name: &str, usage: ExtendedKeyUsagePurpose) -> Result<TlsFiles, rcgen::Error> {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, format!("Turnbridge {name} CA"));
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let mut leaf = CertificateParams::new([name.to_owned()])?;
    leaf.extended_key_usages.push(usage);
    let key = KeyPair::generate()?;
    let certificate = leaf.signed_by(&key, &ca)?.pem();
    Ok(TlsFiles { certificate, key: key.serialize_pem(), peer_ca: ca.pem() })
}
