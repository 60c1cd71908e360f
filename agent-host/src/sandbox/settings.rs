//! The command-line flags that extend what commands can access.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::{grants, toolchains};
use crate::value_parsers::parse_env_variable;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The sandbox's flags.
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct SandboxSettings {
    /// Run commands even where the kernel cannot confine them, because the pod is the sandbox (gVisor, Kata)
    #[arg(long, env = "AGENT_HOST_POD_IS_SANDBOX", value_parser = clap::builder::BoolishValueParser::new())]
    pub pod_is_sandbox: bool,

    /// A toolchain that commands may read and run, except its credential files. Its bin directory is added to PATH
    #[arg(long, env = "AGENT_HOST_TOOLCHAIN", value_name = "DIR", value_delimiter = ':')]
    pub toolchain: Vec<PathBuf>,

    /// A further directory that commands may write, such as a pod's own /dev/shm
    #[arg(long, env = "AGENT_HOST_COMMAND_WRITABLE", value_name = "DIR", value_delimiter = ':')]
    pub command_writable: Vec<PathBuf>,

    /// A variable for every command, one to a flag or line. The model can read it
    #[arg(long, env = "AGENT_HOST_COMMAND_ENV", value_name = "NAME=VALUE")]
    #[arg(value_delimiter = '\n', value_parser = parse_env_variable)]
    pub command_env: Vec<(String, String)>,
}

impl SandboxSettings {
    /// Fails if a granted directory is missing, or if commands could read one of `protected_paths`.
    pub fn validate_grants(&self, protected_paths: &[&Path]) -> anyhow::Result<()> {
        let mut granted_paths: Vec<_> =
            grants::SYSTEM_DIRECTORIES.iter().map(|path| ("the system directory", PathBuf::from(path))).collect();
        for (flag, paths) in [("--toolchain", &self.toolchain), ("--command-writable", &self.command_writable)] {
            for path in paths {
                anyhow::ensure!(path.is_absolute(), "{flag} {} must be an absolute path", path.display());
                granted_paths.push((flag, path.canonicalize().with_context(|| format!("{flag} {}", path.display()))?));
            }
        }
        for directory in protected_paths {
            let canonical_path = canonicalize_allowing_missing(directory)
                .with_context(|| format!("cannot resolve {}", directory.display()))?;
            if let Some((origin, grant)) = granted_paths.iter().find(|(_, grant)| canonical_path.starts_with(grant)) {
                bail!(
                    "commands could read {} through {origin} {}: move one of the two",
                    directory.display(),
                    grant.display()
                );
            }
        }
        Ok(())
    }

    /// Builds a command's entire environment. No variable is inherited from the host.
    pub(super) fn build_environment(&self, home_directory: &Path, temp_directory: &Path) -> BTreeMap<String, OsString> {
        let mut path = OsString::new();
        for program_directory in
            self.toolchain.iter().filter_map(|toolchain| toolchains::find_program_directory(toolchain))
        {
            path.push(program_directory);
            path.push(":");
        }
        path.push(SYSTEM_PATH);
        let mut variables = vec![("PATH", path), ("HOME", home_directory.into()), ("TMPDIR", temp_directory.into())];
        let non_interactive_variables =
            [("LANG", "C.UTF-8"), ("TERM", "dumb"), ("PAGER", "cat"), ("GIT_TERMINAL_PROMPT", "0")];
        // The system's git configuration is denied if it contains a token, and git would fail on that error.
        variables.push(("GIT_CONFIG_NOSYSTEM", "1".into()));
        variables.extend(non_interactive_variables.map(|(name, value)| (name, value.into())));
        // After a commit, git would detach a maintenance process, which is killed with the command and may leave a lock
        // file.
        let git_variables =
            [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "maintenance.auto"), ("GIT_CONFIG_VALUE_0", "false")];
        variables.extend(git_variables.map(|(name, value)| (name, value.into())));
        // rustup defaults to a directory under HOME, which differs in the sandbox.
        let rustup_home = self.toolchain.iter().find(|toolchain| toolchains::is_rustup_home(toolchain));
        variables.extend(rustup_home.map(|directory| ("RUSTUP_HOME", directory.into())));
        variables.extend(self.command_env.iter().map(|(name, value)| (name.as_str(), value.into())));
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Canonicalizes `path`, whose last components may not exist yet.
fn canonicalize_allowing_missing(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(_), Some(parent), Some(name)) => Ok(canonicalize_allowing_missing(parent)?.join(name)),
        (result, ..) => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_may_not_cover_a_protected_directory() {
        let root = tempfile::tempdir().unwrap();
        let get_path = |name: &str| root.path().join(name);
        for directory in ["tools", "secrets/tls"] {
            std::fs::create_dir_all(get_path(directory)).unwrap();
        }
        std::os::unix::fs::symlink(get_path("secrets"), get_path("link")).unwrap();
        let validate_grant = |grant: &str, protected_path: &Path| {
            SandboxSettings { toolchain: vec![get_path(grant)], ..Default::default() }
                .validate_grants(&[protected_path])
        };
        validate_grant("tools", &get_path("secrets/tls")).unwrap();
        for (grant, protected_path) in [("secrets", "secrets/tls"), ("link", "secrets/not/yet"), ("secrets", "link")] {
            let error = validate_grant(grant, &get_path(protected_path)).unwrap_err().to_string();
            assert!(error.contains("commands could read"), "{error}");
        }
        assert!(
            validate_grant("tools", Path::new("/usr/local/tls"))
                .unwrap_err()
                .to_string()
                .contains("system directory /usr")
        );
        assert!(validate_grant("missing", &get_path("secrets")).unwrap_err().to_string().contains("--toolchain"));
    }
}
