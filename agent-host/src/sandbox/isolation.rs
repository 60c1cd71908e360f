//! How commands are isolated from the host, and what one command may access.

pub(super) const POD_IS_SANDBOX_HINT: &str = "If the pod or machine itself is the sandbox (gVisor, Kata), the user or \
    operator can declare that with AGENT_HOST_POD_IS_SANDBOX=true.";

/// What one command may do, in addition to reading the workspace and writing its home and temporary directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CommandAccess {
    pub(super) can_write_workspace: bool,
    /// Whether it may open network sockets, both to listen and to connect.
    pub(super) can_use_network: bool,
}

/// The mechanism that isolates commands from the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// Landlock and seccomp.
    Kernel,
    /// The operator declared the pod to be the sandbox. The string names the kernel support that is missing.
    Pod(String),
    /// No isolation. Commands are rejected with this message.
    Unavailable(String),
}
