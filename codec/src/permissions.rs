//! A turn's effective permissions: the intersection of the run's binding and the turn's binding.

use crate::binding::{Binding, Operation, Policy};
use std::collections::BTreeSet;
use std::sync::Arc;

/// The effective permissions. They can be narrowed and never widened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permissions {
    /// Every binding that applies, widest first. With none, the defaults apply.
    bindings: Vec<Arc<Binding>>,
    operations: BTreeSet<Operation>,
    policy: Arc<Policy>,
}

impl Permissions {
    /// The permissions of a run with this verified binding, or with none.
    pub fn for_run(binding: Option<&Binding>) -> Self {
        let (operations, policy) = match binding {
            Some(binding) => (binding.allowed_operations.as_slice(), binding.policy.clone()),
            None => (Operation::DEFAULT, Policy::default()),
        };
        Self {
            bindings: binding.cloned().map(Arc::new).into_iter().collect(),
            operations: operations.iter().copied().collect(),
            policy: Arc::new(policy),
        }
    }

    /// The intersection of these permissions and the verified `binding`.
    pub fn narrow_to(&self, binding: &Binding) -> Result<Self, String> {
        if self.bindings.iter().any(|outer_binding| outer_binding.attempt != binding.attempt) {
            return Err("effectivePermissionBinding.attempt differs from the configured one".into());
        }
        let mut narrowed_permissions = self.clone();
        narrowed_permissions.bindings.push(Arc::new(binding.clone()));
        narrowed_permissions.operations.retain(|operation| binding.allowed_operations.contains(operation));
        let (policy, binding_policy) = (Arc::make_mut(&mut narrowed_permissions.policy), &binding.policy);
        policy.shell_enabled &= binding_policy.shell_enabled;
        policy.network_enabled &= binding_policy.network_enabled;
        policy.require_approval_for_all_shell |= binding_policy.require_approval_for_all_shell;
        policy.max_output_bytes = policy.max_output_bytes.min(binding_policy.max_output_bytes);
        policy.destructive_command_patterns.extend_from_slice(&binding_policy.destructive_command_patterns);
        policy.destructive_command_patterns.sort();
        policy.destructive_command_patterns.dedup();
        Ok(narrowed_permissions)
    }

    /// Whether tools that require `operation` may be called.
    pub fn allows_operation(&self, operation: Operation) -> bool {
        self.operations.contains(&operation) && (operation != Operation::ShellExecute || self.policy.shell_enabled)
    }

    /// Whether commands may open network sockets.
    pub fn allows_command_network(&self) -> bool {
        self.allows_operation(Operation::NetworkAccess) && self.policy.network_enabled
    }

    /// The combined policy.
    pub fn get_policy(&self) -> &Policy {
        &self.policy
    }

    /// The narrowest binding that applies, to name in a denial.
    pub fn get_binding(&self) -> Option<&Binding> {
        self.bindings.last().map(Arc::as_ref)
    }
}
