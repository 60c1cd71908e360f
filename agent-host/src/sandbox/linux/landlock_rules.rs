//! The Landlock rules: files, signals and Unix sockets.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
    path_beneath_rules,
};

use crate::sandbox::grants::PathGrants;

/// The newest version whose rights we use.
const NEWEST_ABI: ABI = ABI::V9;

fn build_strict_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// Describes the required Landlock feature that this kernel lacks, if any.
pub(super) fn find_missing_support() -> Option<String> {
    if build_strict_ruleset().handle_access(AccessFs::ReadFile).is_err() {
        Some("the kernel does not offer Landlock".to_owned())
    } else if build_strict_ruleset().handle_access(AccessFs::Truncate).is_err() {
        Some("before Linux 6.2, Landlock cannot keep commands from truncating files".to_owned())
    } else {
        None
    }
}

/// Whether Landlock keeps signals inside a command (Linux 6.12).
pub(super) fn can_scope_signals() -> bool {
    build_strict_ruleset().scope(Scope::Signal).is_ok()
}

/// Whether Landlock can tell a Unix socket in the workspace from one outside it (Linux 7.1).
pub(super) fn can_restrict_unix_sockets() -> bool {
    build_strict_ruleset().handle_access(AccessFs::ResolveUnix).is_ok()
}

/// Builds the rules that the kernel supports, or returns `None` if it has no Landlock. Missing paths are skipped.
pub(super) fn build_ruleset(grants: &PathGrants, can_write_workspace: bool) -> Result<Option<OwnedFd>, RulesetError> {
    let all_access = AccessFs::from_all(NEWEST_ABI);
    let write_access = all_access & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev);
    let ruleset = Ruleset::default()
        .handle_access(all_access)?
        .scope(Scope::from_all(NEWEST_ABI))?
        .create()?
        .add_rules(path_beneath_rules(grants.list_readable_paths(), AccessFs::from_read(NEWEST_ABI)))?
        .add_rules(path_beneath_rules(grants.list_writable_paths(can_write_workspace), write_access))?;
    Ok(ruleset.into())
}

/// Enforces `ruleset` on the calling thread, which must have `no_new_privs` set. It is safe between fork and exec.
#[expect(unsafe_code, reason = "the landlock crate can enforce a rule set only once")]
pub(super) fn enforce_ruleset(ruleset: RawFd) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[expect(unsafe_code, reason = "only the child may enter the rules")]
pub(in crate::sandbox) fn confine_files(command: &mut tokio::process::Command, grants: &PathGrants) -> io::Result<()> {
    if let Some(ruleset) = build_ruleset(grants, true).map_err(io::Error::other)? {
        let confine_process = move || {
            rustix::thread::set_no_new_privs(true)?;
            enforce_ruleset(ruleset.as_raw_fd())
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(confine_process) };
    }
    Ok(())
}
