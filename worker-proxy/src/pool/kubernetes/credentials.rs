//! A worker's certificate and token keys. The files are read on each use, so a rotation needs no restart.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use codec::{ErrorCode, RunId};
use net::tls::ClientTls;

use super::{lease::PodBinding, pod::HostPod};
use crate::{
    client::{HostAddress, HostClient},
    error::Error,
    pool::token::TokenKey,
};

const CURRENT_KEY_FILE: &str = "token-key";
const PREVIOUS_KEY_FILE: &str = "previous-token-key";

pub(super) struct WorkerCredentials {
    directory: PathBuf,
    pub tls: ClientTls,
}

impl WorkerCredentials {
    pub fn from_directory(directory: &Path) -> Result<Self, Error> {
        let tls = ClientTls::load(directory).map_err(create_credentials_error)?;
        let credentials = Self { directory: directory.into(), tls };
        credentials.read_current_key()?;
        Ok(credentials)
    }

    /// Binds `pod` to the current token key.
    pub fn create_binding(&self, pod: &HostPod) -> Result<PodBinding, Error> {
        Ok(PodBinding { pod_name: pod.name.clone(), pod_uid: pod.uid.clone(), key_id: self.read_current_key()?.id() })
    }

    /// A client for `pod`, with the turn token that the key of `binding` derives for `run_id`.
    pub fn create_client(&self, run_id: &RunId, binding: &PodBinding, pod: &HostPod) -> Result<HostClient, Error> {
        let url = pod.address.and_then(|address| format!("https://{address}").parse().ok());
        let url = url.ok_or_else(|| Error::host_gone(format_args!("the pod {} has no address", pod.name)))?;
        let address = HostAddress { url, tls: Some(self.tls.clone()), pod_uid: Some(pod.uid.clone()) };
        HostClient::new(address, self.find_key(&binding.key_id)?.derive_token(run_id, &pod.uid))
    }

    fn read_current_key(&self) -> Result<TokenKey, Error> {
        self.read_key(CURRENT_KEY_FILE)?
            .ok_or_else(|| create_credentials_error(format!("{} has no {CURRENT_KEY_FILE}", self.directory.display())))
    }

    fn find_key(&self, key_id: &str) -> Result<TokenKey, Error> {
        for file_name in [CURRENT_KEY_FILE, PREVIOUS_KEY_FILE] {
            if let Some(key) = self.read_key(file_name)?.filter(|key| key.id() == key_id) {
                return Ok(key);
            }
        }
        let message = "this worker lacks the run's token key: a rotated key has not reached it yet, or the run is \
                       older than two rotations";
        Err(Error::retryable(ErrorCode::TokenKeyUnknown, message))
    }

    fn read_key(&self, file_name: &str) -> Result<Option<TokenKey>, Error> {
        let path = self.directory.join(file_name);
        let key = match std::fs::read(&path) {
            Ok(bytes) => TokenKey::new(bytes).map_err(|error| error.message),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(error.to_string()),
        };
        key.map(Some).map_err(|cause| create_credentials_error(format!("{}: {cause}", path.display())))
    }
}

fn create_credentials_error(cause: impl std::fmt::Display) -> Error {
    let advice = "mount the chart's worker-tls and token-key Secrets there, or set --credentials-dir";
    Error::permanent(ErrorCode::WorkerCredentialsInvalid, format!("{cause}; {advice}"))
}
