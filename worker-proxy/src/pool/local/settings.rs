//! The settings of local hosts, and their defaults from the environment.

use std::ffi::OsString;
use std::path::PathBuf;

/// The variables that a host needs in order to reach a provider through this process's network. None is a credential.
const NETWORK_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// How a [`LocalPool`](crate::LocalPool) starts its hosts.
#[derive(Clone, Debug)]
pub struct LocalSettings {
    /// How many standby hosts to keep. With 0, each run starts its own.
    pub warm: usize,
    /// An `agent-host` program. Without one, the current executable is used, which must call
    /// [`become_host_if_asked`](crate::LocalPool::become_host_if_asked).
    pub program: Option<PathBuf>,
    /// Shared workspaces and source repositories must be under this directory.
    pub workspace_root: PathBuf,
    /// Additional flags for each host.
    pub arguments: Vec<OsString>,
    /// Each host's whole environment.
    pub environment: Vec<(OsString, OsString)>,
}

impl Default for LocalSettings {
    fn default() -> Self {
        Self { warm: 1, program: None, workspace_root: "/".into(), arguments: Vec::new(), environment: Vec::new() }
    }
}

impl LocalSettings {
    /// The defaults, plus read-only grants for the toolchains on `PATH`, the git that is on it, and those of this
    /// process's variables that name a proxy or certificate authorities or start with `AGENT_HOST_`.
    pub fn from_env() -> Self {
        let is_setting = |name: &str| {
            // A local host always serves TLS, which conflicts with `AGENT_HOST_ALLOW_PLAIN_HTTP`.
            (name.starts_with("AGENT_HOST_") && name != "AGENT_HOST_ALLOW_PLAIN_HTTP")
                || NETWORK_VARIABLES.iter().any(|variable| variable.eq_ignore_ascii_case(name))
        };
        let settings = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting));
        Self {
            arguments: agent_host::build_toolchain_flags(|name| std::env::var_os(name)),
            environment: settings.chain(build_host_path().map(|path| ("PATH".into(), path))).collect(),
            ..Self::default()
        }
    }
}

/// A `PATH` with only the directory of git and the system directories, which is all that a host runs programs from.
fn build_host_path() -> Option<OsString> {
    let has_git = |directory: &PathBuf| directory.is_absolute() && directory.join("git").is_file();
    let directory = std::env::split_paths(&std::env::var_os("PATH")?).find(has_git)?;
    std::env::join_paths([directory, "/usr/bin".into(), "/bin".into()]).ok()
}
