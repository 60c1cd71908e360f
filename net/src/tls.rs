//! TLS settings from a directory of `tls.crt`, `tls.key` and `ca.crt`, reloaded when the files change.

use parking_lot::Mutex;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The DNS name in every host's certificate. Workers verify it whatever address they connect to.
pub const HOST_NAME: &str = "agent-host";
/// The minimum interval between checks for changed files. Only a new connection triggers one, so no timer runs.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// A TLS directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

fn prefix_error<E: std::fmt::Display>(file: &str) -> impl Fn(E) -> TlsError {
    move |error| TlsError(format!("{file}: {error}"))
}

/// The contents of a TLS directory, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct TlsFiles {
    /// `tls.crt`: our certificate, then its intermediates.
    pub certificate: String,
    /// `tls.key`: its private key.
    pub key: String,
    /// `ca.crt`: the certificate authorities of the *peer*. Empty if the peer is not verified.
    pub peer_ca: String,
}

impl TlsFiles {
    fn read_from_directory(directory: &Path, requires_ca: bool) -> Result<Self, TlsError> {
        let read_file = |file| std::fs::read_to_string(directory.join(file)).map_err(prefix_error(file));
        let peer_ca = if requires_ca { read_file("ca.crt")? } else { String::new() };
        if requires_ca {
            parse_certificates("ca.crt", &peer_ca)?;
        }
        Ok(Self { certificate: read_file("tls.crt")?, key: read_file("tls.key")?, peer_ca })
    }

    /// Writes the three files into a new directory that only its owner can enter.
    pub fn write(&self, directory: &Path) -> std::io::Result<()> {
        std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).create(directory)?;
        std::fs::write(directory.join("tls.crt"), &self.certificate)?;
        std::fs::write(directory.join("tls.key"), &self.key)?;
        std::fs::write(directory.join("ca.crt"), &self.peer_ca)
    }

    fn parse_identity(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), TlsError> {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).map_err(prefix_error("tls.key"))?;
        Ok((parse_certificates("tls.crt", &self.certificate)?, key))
    }

    fn parse_roots(&self) -> Result<Arc<RootCertStore>, TlsError> {
        let mut roots = RootCertStore::empty();
        for certificate in parse_certificates("ca.crt", &self.peer_ca)? {
            roots.add(certificate).map_err(prefix_error("ca.crt"))?;
        }
        Ok(roots.into())
    }
}

fn parse_certificates(file: &str, pem: &str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().map_err(prefix_error(file))?;
    if certificates.is_empty() { Err(prefix_error(file)("it holds no PEM certificate")) } else { Ok(certificates) }
}

fn get_crypto_provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

/// A TLS configuration that is reloaded when the files in its directory change. Clones share it.
pub struct Tls<C>(Arc<ConfigSource<C>>);

/// The configuration of a server.
pub type ServerTls = Tls<ServerConfig>;
/// The configuration of a worker's connections to hosts.
pub type ClientTls = Tls<ClientConfig>;

type BuildConfig<C> = fn(&TlsFiles) -> Result<C, TlsError>;

struct ConfigSource<C> {
    directory: Option<PathBuf>,
    build_config: BuildConfig<C>,
    loaded: Mutex<LoadedConfig<C>>,
}

struct LoadedConfig<C> {
    pem: TlsFiles,
    config: Arc<C>,
    last_checked: Instant,
}

impl<C> Clone for Tls<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> std::fmt::Debug for Tls<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tls").field(&self.0.directory).finish()
    }
}

impl<C> Tls<C> {
    fn new(directory: Option<PathBuf>, pem: TlsFiles, build_config: BuildConfig<C>) -> Result<Self, TlsError> {
        let loaded = Mutex::new(LoadedConfig { config: build_config(&pem)?.into(), pem, last_checked: Instant::now() });
        Ok(Self(Arc::new(ConfigSource { directory, build_config, loaded })))
    }

    fn open(directory: &Path, requires_ca: bool, build_config: BuildConfig<C>) -> Result<Self, TlsError> {
        let load_result = TlsFiles::read_from_directory(directory, requires_ca)
            .and_then(|pem| Self::new(Some(directory.into()), pem, build_config));
        load_result.map_err(prefix_error(&format!("the TLS directory {}", directory.display())))
    }

    /// The configuration for a new connection. While the files are invalid, it is the last valid one.
    pub fn get_config(&self) -> Arc<C> {
        let mut loaded = self.0.loaded.lock();
        if let Some(directory) = self.0.directory.as_ref().filter(|_| loaded.last_checked.elapsed() >= RELOAD_INTERVAL)
        {
            loaded.last_checked = Instant::now();
            let reload_result =
                TlsFiles::read_from_directory(directory, !loaded.pem.peer_ca.is_empty()).and_then(|pem| {
                    if pem != loaded.pem {
                        loaded.config = (self.0.build_config)(&pem)?.into();
                        loaded.pem = pem;
                        tracing::info!(directory = %directory.display(), "reloaded the TLS files");
                    }
                    Ok(())
                });
            if let Err(error) = reload_result {
                tracing::warn!(directory = %directory.display(), %error, "keeping the TLS files read earlier");
            }
        }
        loaded.config.clone()
    }
}

impl ServerTls {
    /// Verifies a client's certificate against `ca.crt` if it presents one; [`crate::server::Peer`] reports
    /// whether it did. Certificates are optional so that a health probe can use the same port.
    pub fn load_mutual(directory: &Path) -> Result<Self, TlsError> {
        Self::open(directory, true, build_server_config)
    }

    /// Asks for no client certificate, and needs no `ca.crt`.
    pub fn load_without_client_auth(directory: &Path) -> Result<Self, TlsError> {
        Self::open(directory, false, build_server_config)
    }
}

fn build_server_config(pem: &TlsFiles) -> Result<ServerConfig, TlsError> {
    let client_verifier = match pem.peer_ca.is_empty() {
        true => WebPkiClientVerifier::no_client_auth(),
        false => WebPkiClientVerifier::builder_with_provider(pem.parse_roots()?, get_crypto_provider())
            .allow_unauthenticated()
            .build()
            .map_err(prefix_error("ca.crt"))?,
    };
    let (chain, key) = pem.parse_identity()?;
    ServerConfig::builder_with_provider(get_crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(client_verifier).with_single_cert(chain, key))
        .map_err(prefix_error("tls.crt and tls.key"))
}

impl ClientTls {
    /// Presents `tls.crt`, and trusts only hosts that `ca.crt` signed.
    pub fn load(directory: &Path) -> Result<Self, TlsError> {
        Self::open(directory, true, build_client_config)
    }

    /// Like [`load`](Self::load), for a key that is only in memory.
    pub fn from_pem(pem: TlsFiles) -> Result<Self, TlsError> {
        Self::new(None, pem, build_client_config)
    }
}

fn build_client_config(pem: &TlsFiles) -> Result<ClientConfig, TlsError> {
    let ((chain, key), roots) = (pem.parse_identity()?, pem.parse_roots()?);
    let mut config = ClientConfig::builder_with_provider(get_crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key))
        .map_err(prefix_error("tls.crt and tls.key"))?;
    // All hosts share `HOST_NAME`, so one host's TLS session ticket would be sent to other hosts.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}
