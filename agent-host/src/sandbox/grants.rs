//! Which paths a command may use.
#![cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Landlock enforces grants"))]

use std::path::{Path, PathBuf};

/// Read-only for every command. In `/proc`, Landlock denies other processes' memory, environment and descriptors.
pub(super) const SYSTEM_DIRECTORIES: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/proc",
    "/sys/devices/system",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
    "/etc/ssl/certs",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
];

/// The entries of `/etc` that programs need. The others are denied, because secrets are usually mounted there.
const READABLE_ETC_ENTRIES: &str = "ca-certificates crypto-policies debian_version fonts gai.conf gitattributes group \
    host.conf hostname hosts ld.so.cache ld.so.conf ld.so.conf.d locale.alias localtime lsb-release magic \
    maven/logging maven/m2.conf mime.types nsswitch.conf os-release passwd pki/tls/openssl.cnf protocols resolv.conf \
    services shells ssl/cert.pem ssl/openssl.cnf terminfo timezone";
/// Directories of `/etc` that carry a version in their name.
const READABLE_ETC_PREFIXES: [&str; 5] = ["java", "ld-musl", "mono", "perl", "python"];

const WRITABLE_DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// Where package managers keep tokens, relative to a toolchain's directory.
const TOOLCHAIN_CREDENTIAL_FILES: &str = "credentials credentials.toml config config.toml auth.json auth.toml \
    .env .netrc .npmrc npmrc etc/npmrc .yarnrc .yarnrc.yml .pypirc pip.conf .condarc condarc .git-credentials \
    .git/config settings.xml settings-security.xml gradle.properties NuGet.Config .ssh .aws .azure .kube .docker \
    .gnupg .config";

/// The credential files of toolchains that are installed in the system directories.
const SYSTEM_CREDENTIAL_FILES: [&str; 5] =
    ["/usr/etc/npmrc", "/usr/pip.conf", "/usr/local/etc/npmrc", "/usr/local/etc/gitconfig", "/usr/local/pip.conf"];

/// The paths that one run's commands may access.
pub(super) struct PathGrants {
    toolchains: Vec<PathBuf>,
    writable_paths: Vec<PathBuf>,
    workspace: PathBuf,
}

impl PathGrants {
    pub(super) fn new(
        toolchains: &[PathBuf],
        extra_writable_paths: &[PathBuf],
        workspace: &Path,
        run_directories: impl IntoIterator<Item = PathBuf>,
    ) -> Self {
        // Grants inside the workspace are dropped: the rules are built later, when a command may have replaced such a
        // path with a symlink.
        let canonical_workspace = workspace.canonicalize().unwrap_or_else(|_| workspace.to_owned());
        let exclude_workspace_paths = |paths: &[PathBuf]| -> Vec<_> {
            paths
                .iter()
                .filter_map(|path| path.canonicalize().ok())
                .filter(|path| !path.starts_with(&canonical_workspace))
                .collect()
        };
        let writable_paths = run_directories
            .into_iter()
            .chain(WRITABLE_DEVICES.map(PathBuf::from))
            .chain(exclude_workspace_paths(extra_writable_paths));
        Self {
            toolchains: exclude_workspace_paths(toolchains),
            writable_paths: writable_paths.collect(),
            workspace: workspace.to_owned(),
        }
    }

    pub(super) fn list_readable_paths(&self) -> Vec<PathBuf> {
        let etc = Path::new("/etc");
        let credential_files: Vec<_> =
            SYSTEM_CREDENTIAL_FILES.iter().map(PathBuf::from).filter(|path| path.exists()).collect();
        let mut paths = Vec::new();
        for directory in SYSTEM_DIRECTORIES {
            grant_path_excluding(Path::new(directory), &credential_files, &mut paths);
        }
        paths.extend(READABLE_ETC_ENTRIES.split_whitespace().map(|name| etc.join(name)));
        paths.extend(list_entries(etc).filter(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            READABLE_ETC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        }));
        // Cargo fails if it cannot read this file, but CI images store tokens in it.
        let git_config = etc.join("gitconfig");
        if std::fs::read_to_string(&git_config).is_ok_and(|config| !may_contain_credential(&config)) {
            paths.push(git_config);
        }
        for toolchain in &self.toolchains {
            let credential_files = TOOLCHAIN_CREDENTIAL_FILES.split_whitespace().map(|name| toolchain.join(name));
            grant_path_excluding(
                toolchain,
                &credential_files.filter(|path| path.exists()).collect::<Vec<_>>(),
                &mut paths,
            );
        }
        paths.push(self.workspace.clone());
        paths
    }

    pub(super) fn list_writable_paths(&self, include_workspace: bool) -> impl Iterator<Item = &PathBuf> {
        self.writable_paths.iter().chain(include_workspace.then_some(&self.workspace))
    }
}

fn may_contain_credential(git_config: &str) -> bool {
    git_config.to_ascii_lowercase().lines().any(|line| {
        ["extraheader", "password", "token"].iter().any(|word| line.contains(word))
            || (line.contains("http") && line.contains('@'))
    })
}

fn list_entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Landlock cannot exclude a file from a granted directory, so a directory that holds one is granted entry by entry.
fn grant_path_excluding(path: &Path, excluded_paths: &[PathBuf], granted_paths: &mut Vec<PathBuf>) {
    if !excluded_paths.iter().any(|excluded_path| excluded_path.starts_with(path)) {
        granted_paths.push(path.to_owned());
    } else if !excluded_paths.iter().any(|excluded_path| excluded_path == path) {
        // A rule on a symlink would grant its target, which can be anywhere.
        for entry in list_entries(path).filter(|entry| !entry.is_symlink()) {
            grant_path_excluding(&entry, excluded_paths, granted_paths);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::may_contain_credential;

    #[test]
    fn only_a_git_configuration_without_credentials_is_granted() {
        assert!(may_contain_credential("[http]\n\textraHeader = Authorization: Basic YTpi\n"));
        assert!(may_contain_credential("[url \"https://a:b@example.com/\"]\n\tinsteadOf = https://example.com/\n"));
        assert!(!may_contain_credential("[user]\n\temail = a@example.com\n[http]\n\tpostBuffer = 1\n"));
    }
}
