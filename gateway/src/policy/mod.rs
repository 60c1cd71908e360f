//! The operator's policy file: trusted issuers, tenants, limits and partner connections.

mod file;
mod scope;
mod secret;

pub(crate) use self::{
    file::{ApprovalRequirement, GatewayPolicy, IssuerSettings, OutboundSettings, SecureUrl, TenantLimits},
    scope::{APPROVE_SCOPE, SUBMIT_SCOPE, Scope},
    secret::read_secret_from_env,
};
