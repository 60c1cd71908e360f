//! The remote repository of a fetch or a push.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use codec::Secret;
use url::Url;

use crate::command::{GitCommand, SAFE_CONFIG};

/// A remote repository: a directory, or a server.
#[derive(Debug, Clone)]
pub enum Remote {
    /// A repository on this machine or on a shared volume.
    Directory(PathBuf),
    /// A repository on a git server.
    Https(GitServer),
}

/// A repository that is reached over HTTPS.
#[derive(Debug, Clone)]
pub struct GitServer {
    url: Url,
    token: Option<Secret>,
    ca_file: Option<PathBuf>,
}

impl GitServer {
    /// Checks that `url` is HTTPS and holds no credential, which would show in process lists and errors.
    pub fn new(url: &str) -> Result<Self, &'static str> {
        let url = Url::parse(url).ok().filter(|url| url.scheme() == "https").ok_or("is not an https:// URL")?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err("must hold no user name, password or query; give the token separately");
        }
        Ok(Self { url, token: None, ca_file: None })
    }

    /// Authenticates with an access token, or with `user:password`.
    #[must_use]
    pub fn with_token(self, token: Option<Secret>) -> Self {
        Self { token: token.filter(|token| !token.is_blank()), ..self }
    }

    /// Trusts the certificate authorities in `ca_file`, which is PEM.
    #[must_use]
    pub fn with_ca_file(self, ca_file: Option<PathBuf>) -> Self {
        Self { ca_file, ..self }
    }

    /// The repository's URL.
    pub fn get_url(&self) -> &Url {
        &self.url
    }

    /// The credential, if it has one.
    pub fn get_token(&self) -> Option<&Secret> {
        self.token.as_ref()
    }

    fn format_authorization_header(&self) -> Option<String> {
        let token = self.token.as_ref()?.expose();
        let user = if token.contains(':') { "" } else { "x-access-token:" };
        Some(format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}{token}"))))
    }
}

impl GitCommand {
    /// Ends the options of a `fetch`, `push` or `ls-remote` and adds `remote`. Refspecs follow.
    #[must_use]
    pub fn with_remote(self, remote: &Remote) -> Self {
        match remote {
            Remote::Directory(path) => self.add_directory_remote(path),
            Remote::Https(server) => self.add_server_remote(server),
        }
    }

    fn add_directory_remote(self, path: &Path) -> Self {
        // The remote end is a separate process, which inherits no settings. A shared volume's owner is often
        // another user, and searching for deltas only slows a copy between two directories.
        let safe_config = SAFE_CONFIG.join(" -c ");
        let git = format!("git -c {safe_config} -c 'safe.directory=*' ");
        let option = match self.subcommand {
            "push" => format!("--receive-pack={git} -c receive.autoGc=false -c receive.fsckObjects=true receive-pack"),
            _ => format!("--upload-pack={git} -c pack.window=0 -c pack.compression=0 upload-pack"),
        };
        self.env("GIT_ALLOW_PROTOCOL", "file").args([OsStr::new(&option), OsStr::new("--"), path.as_os_str()])
    }

    fn add_server_remote(mut self, server: &GitServer) -> Self {
        if let Some(authorization) = server.format_authorization_header() {
            // A redirect would send the header to another server.
            self = self.with_config("http.extraHeader", &authorization).with_config("http.followRedirects", "false");
        }
        self.command_mut().envs(server.ca_file.iter().map(|file| ("GIT_SSL_CAINFO", file)));
        let command = self.env("GIT_HTTP_LOW_SPEED_LIMIT", "1").env("GIT_HTTP_LOW_SPEED_TIME", "60");
        command.env("GIT_ALLOW_PROTOCOL", "https").args(["--", server.url.as_str()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_https_urls_name_a_server() {
        assert!(GitServer::new("https://git.example/team/app.git").is_ok());
        for url in ["http://git.example/a", "ssh://git.example/a", "https://me:key@git.example/a", "ext::sh", "-x"] {
            assert!(GitServer::new(url).is_err(), "{url}");
        }
    }
}
