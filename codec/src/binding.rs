//! The permission binding: what a run may do, with hashes that verify its integrity.

use crate::ids::RunId;
use crate::protojson::deserialize_integer;
use crate::string_enum::string_enum;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;

string_enum! {
    /// A class of tools.
    pub enum Operation {
        /// Report intent and outcome.
        Observe = "observe",
        /// Read files and list directories.
        WorkspaceRead = "workspace.read",
        /// Search file names and contents.
        WorkspaceSearch = "workspace.search",
        /// Create and change files.
        WorkspaceWrite = "workspace.write",
        /// Run commands.
        ShellExecute = "shell.execute",
        /// Reach the network.
        NetworkAccess = "network.access",
        /// Read through the platform's own tools.
        AgentweaverRead = "agentweaver.read",
        /// Change things through the platform's own tools.
        AgentweaverWrite = "agentweaver.write",
        /// Start and stop long-running processes.
        PreviewManage = "preview.manage",
        /// Ask the user a question.
        HumanInteraction = "human.interaction",
    }
}

impl Operation {
    /// What a run without a binding may do.
    pub const DEFAULT: &[Self] = &[
        Self::Observe,
        Self::WorkspaceRead,
        Self::WorkspaceSearch,
        Self::WorkspaceWrite,
        Self::ShellExecute,
        Self::HumanInteraction,
    ];
}

/// The settings that qualify a binding's operations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    /// Hashed, and otherwise unused: the workspace comes from `/configure`.
    pub repository_path: String,
    /// Whether `shell.execute` takes effect.
    pub shell_enabled: bool,
    /// Hashed, and otherwise unused: only the operator can disable the sandbox.
    pub direct: bool,
    /// Whether commands may open network sockets, given `network.access`.
    pub network_enabled: bool,
    /// Hashed, and otherwise unused: tools never leave the workspace.
    pub allowed_repository_roots: Vec<String>,
    /// A command that contains one of these needs approval.
    pub destructive_command_patterns: Vec<String>,
    /// Whether every command needs approval.
    pub require_approval_for_all_shell: bool,
    /// Hashed, and otherwise unused: configured secrets are always redacted, and nothing else is.
    pub redact_pii: bool,
    /// The maximum size of one tool call's output, in bytes.
    #[serde(deserialize_with = "deserialize_integer")]
    pub max_output_bytes: usize,
}

impl Default for Policy {
    fn default() -> Self {
        let destructive_patterns = ["rm -rf", "rm -fr", "git push", "git reset --hard", "git clean -f"];
        Self {
            repository_path: String::new(),
            shell_enabled: true,
            direct: false,
            network_enabled: false,
            allowed_repository_roots: Vec::new(),
            destructive_command_patterns: destructive_patterns.map(String::from).into(),
            require_approval_for_all_shell: false,
            redact_pii: true,
            max_output_bytes: 4 << 20,
        }
    }
}

/// An `effectivePermissionBinding`. After changing a field, recompute its hashes with `with_hashes`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    /// Always 1.
    #[serde(deserialize_with = "deserialize_integer")]
    pub schema_version: u32,
    /// The hash of the binding's identity and `version`.
    pub binding_id: String,
    /// The hash of the policy and operations.
    pub version: String,
    /// The issuer's name.
    pub source: String,
    /// The run that it is for.
    pub run_id: String,
    /// The attempt number of that run.
    #[serde(deserialize_with = "deserialize_integer")]
    pub attempt: i32,
    /// A label for what it applies to, chosen by the issuer.
    pub scope: String,
    /// The classes of tools that are allowed.
    pub allowed_operations: Vec<Operation>,
    /// The settings that qualify them.
    pub policy: Policy,
    /// The binding that this one was narrowed from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent_binding_id: Option<String>,
    /// That binding's `version`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent_version: Option<String>,
}

impl Binding {
    /// A binding for the first attempt of `run_id`, with its hashes computed.
    pub fn new(run_id: &RunId, operations: impl IntoIterator<Item = Operation>, policy: Policy) -> Self {
        Self {
            schema_version: 1,
            binding_id: String::new(),
            version: String::new(),
            source: "turnbridge".into(),
            run_id: run_id.to_string(),
            attempt: 1,
            scope: "run".into(),
            allowed_operations: BTreeSet::from_iter(operations).into_iter().collect(),
            policy,
            parent_binding_id: None,
            parent_version: None,
        }
        .with_hashes()
    }

    /// Computes `version` and `bindingId` from the other fields.
    #[must_use]
    pub fn with_hashes(mut self) -> Self {
        self.version = self.compute_version();
        self.binding_id = self.compute_id();
        self
    }

    /// Checks that the binding's hashes match its content, and that it was issued for `run`.
    pub fn verify(&self, run: &RunId) -> Result<(), String> {
        let error_message = if self.schema_version != 1 {
            "schemaVersion must be 1"
        } else if !run.is_same_or_parent_of(&self.run_id) {
            "runId names another run"
        } else if BTreeSet::from_iter(&self.allowed_operations).len() != self.allowed_operations.len() {
            "allowedOperations has a duplicate"
        } else if self.version != self.compute_version() {
            "version is not the hash of the policy and operations"
        } else if self.binding_id != self.compute_id() {
            "bindingId is not the hash of the binding"
        } else {
            return Ok(());
        };
        Err(format!("effectivePermissionBinding.{error_message}"))
    }

    fn compute_version(&self) -> String {
        let format_bool = |value| if value { "True" } else { "False" };
        let policy = &self.policy;
        let hash = hash_lines(&[
            &policy.repository_path,
            format_bool(policy.shell_enabled),
            format_bool(policy.direct),
            format_bool(policy.network_enabled),
            &join_sorted(policy.allowed_repository_roots.iter().map(String::as_str)),
            &join_sorted(policy.destructive_command_patterns.iter().map(String::as_str)),
            format_bool(policy.require_approval_for_all_shell),
            format_bool(policy.redact_pii),
            &policy.max_output_bytes.to_string(),
            &join_sorted(self.allowed_operations.iter().map(|operation| operation.as_str())),
        ]);
        format!("sha256:{hash}")
    }

    fn compute_id(&self) -> String {
        let hash = hash_lines(&[
            &self.schema_version.to_string(),
            &self.run_id,
            &self.attempt.to_string(),
            &self.source,
            &self.scope,
            &self.version,
            self.parent_binding_id.as_deref().unwrap_or_default(),
            self.parent_version.as_deref().unwrap_or_default(),
        ]);
        format!("epb-{hash}")
    }
}

fn hash_lines(lines: &[&str]) -> String {
    hex::encode(Sha256::digest(lines.join("\n")))
}

fn join_sorted<'a>(items: impl Iterator<Item = &'a str>) -> String {
    let mut items: Vec<_> = items.collect();
    // .NET's ordinal order compares UTF-16 code units.
    items.sort_by(|a, b| a.encode_utf16().cmp(b.encode_utf16()));
    items.join("|")
}
