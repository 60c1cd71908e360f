//! Finds the toolchains behind a user's `PATH`, so that local commands can use them.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::grants::SYSTEM_DIRECTORIES;

const PROGRAM_DIRECTORIES: [&str; 3] = ["shims", "bin", "sbin"];

/// The siblings of a program directory that belong to the installation. The parent is not granted, because it may be
/// another project.
const INSTALLATION_ENTRIES: &str = "lib lib64 libexec include share conf jmods pkg pyvenv.cfg go.env \
    VERSION version versions installs plugins pyenv.d rbenv.d x86_64-conda-linux-gnu aarch64-conda-linux-gnu";
/// The same for `~/.local`, whose `share` also holds keyrings and application data.
const USER_INSTALLATION_ENTRIES: &str = "lib include share/pipx/venvs share/uv/python share/uv/tools";

/// Builds the host arguments that let commands run the programs on the `PATH` that `read_variable` returns.
///
/// They grant each program directory and the installed files beside it, never the home directory or a credential file.
/// A flag overrides its variable, so they also repeat `AGENT_HOST_TOOLCHAIN` and `AGENT_HOST_COMMAND_ENV`.
pub fn build_toolchain_flags(read_variable: impl Fn(&str) -> Option<OsString>) -> Vec<OsString> {
    let (path, grants) = find_toolchains(&read_variable);
    let mut toolchains: Vec<_> =
        std::env::split_paths(&read_variable("AGENT_HOST_TOOLCHAIN").unwrap_or_default()).collect();
    toolchains.retain(|toolchain| !toolchain.as_os_str().is_empty());
    let format_flag = |name: &str, value: &OsStr| [name.as_ref(), value].join(OsStr::new(""));
    let mut flags: Vec<_> =
        toolchains.iter().chain(&grants).map(|grant| format_flag("--toolchain=", grant.as_ref())).collect();
    if !path.is_empty() {
        let path = std::env::join_paths(
            toolchains.iter().filter_map(|toolchain| find_program_directory(toolchain)).chain(path),
        );
        flags.extend(path.map(|path| format_flag("--command-env=PATH=", &path)));
    }
    let command_env = read_variable("AGENT_HOST_COMMAND_ENV").unwrap_or_default().to_string_lossy().into_owned();
    flags.extend(
        command_env.lines().filter(|line| !line.is_empty()).map(|line| format_flag("--command-env=", line.as_ref())),
    );
    flags
}

/// Returns the entries of `PATH` that can be granted, and the paths outside the system directories that they need.
pub(super) fn find_toolchains(read_variable: impl Fn(&str) -> Option<OsString>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let canonicalize = |path: PathBuf| path.canonicalize().ok();
    let home_directory = read_variable("HOME").map(PathBuf::from).and_then(canonicalize);
    let temp_directory = canonicalize(read_variable("TMPDIR").map_or_else(|| "/tmp".into(), PathBuf::from));
    let contains_private_directory = |directory: &Path| {
        [&home_directory, &temp_directory]
            .into_iter()
            .flatten()
            .any(|private_directory| private_directory.starts_with(directory))
    };

    let (mut path, mut grants) = (Vec::new(), Vec::new());
    for entry in std::env::split_paths(&read_variable("PATH").unwrap_or_default()).filter(|entry| entry.is_absolute()) {
        let Some(program_directory) =
            canonicalize(entry.clone()).filter(|program_directory| !contains_private_directory(program_directory))
        else {
            continue;
        };
        path.push(entry);
        if let Some(prefix) = program_directory
            .parent()
            .filter(|prefix| is_program_directory(&program_directory) && !contains_private_directory(prefix))
        {
            let installation_entries =
                if prefix.ends_with(".local") { USER_INSTALLATION_ENTRIES } else { INSTALLATION_ENTRIES };
            let go_sources = prefix.join("go.env").exists().then_some("src");
            let siblings = installation_entries
                .split_whitespace()
                .chain(go_sources)
                .filter_map(|name| canonicalize(prefix.join(name)));
            grants.extend(siblings.filter(|path| path.starts_with(prefix) && path != prefix));
        }
        grants.push(program_directory);
    }
    let rustup_home =
        read_variable("RUSTUP_HOME").map(PathBuf::from).or_else(|| Some(home_directory.as_ref()?.join(".rustup")));
    grants.extend(rustup_home.filter(|directory| is_rustup_home(directory)));

    let mut grants: Vec<_> = grants.into_iter().filter_map(canonicalize).collect();
    grants.retain(|grant| {
        !contains_private_directory(grant)
            && !SYSTEM_DIRECTORIES.iter().any(|system_directory| grant.starts_with(system_directory))
    });
    grants.sort();
    grants.dedup();
    (path, grants)
}

fn is_program_directory(directory: &Path) -> bool {
    PROGRAM_DIRECTORIES.iter().any(|name| directory.ends_with(name))
}

/// Returns the directory that `toolchain` adds to `PATH`.
pub(super) fn find_program_directory(toolchain: &Path) -> Option<PathBuf> {
    if is_program_directory(toolchain) {
        return Some(toolchain.to_owned());
    }
    PROGRAM_DIRECTORIES.iter().map(|name| toolchain.join(name)).find(|directory| directory.is_dir())
}

pub(super) fn is_rustup_home(directory: &Path) -> bool {
    directory.join("toolchains").is_dir() && directory.join("settings.toml").is_file()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_entry_grants_its_installation_but_no_other_sibling() {
        let temp_directory = tempfile::tempdir().unwrap();
        let home_directory = temp_directory.path().canonicalize().unwrap();
        let directories = ".cargo/bin .rustup/toolchains .local/bin .local/share/keyrings bin lib node/bin node/lib \
            project/bin project/src";
        for directory in directories.split_whitespace() {
            std::fs::create_dir_all(home_directory.join(directory)).unwrap();
        }
        for file in [".cargo/credentials.toml", ".rustup/settings.toml", "project/.env"] {
            std::fs::write(home_directory.join(file), "").unwrap();
        }
        std::os::unix::fs::symlink("../.local/share", home_directory.join("project/lib")).unwrap();
        let expected_path = "~/.cargo/bin:~/.local/bin:~/bin:~/node/bin:~/project/bin:/usr/bin";
        let path = format!("~:.:~/missing:{expected_path}").replace('~', home_directory.to_str().unwrap());
        let flags = build_toolchain_flags(|name| match name {
            "PATH" => Some(path.clone().into()),
            "HOME" => Some(home_directory.clone().into()),
            _ => None,
        });
        let flags: Vec<_> =
            flags.iter().map(|flag| flag.to_str().unwrap().replace(home_directory.to_str().unwrap(), "~")).collect();
        let granted_directories = [".cargo/bin", ".local/bin", ".rustup", "bin", "node/bin", "node/lib", "project/bin"];
        let mut expected = granted_directories.map(|directory| format!("--toolchain=~/{directory}")).to_vec();
        expected.push(format!("--command-env=PATH={expected_path}"));
        assert_eq!(flags, expected);
    }
}
