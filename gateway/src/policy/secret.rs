//! Credentials that the policy and the releases name by environment variable.

/// Reads `variable` and trims it, because files and Secrets often end with a newline.
pub(crate) fn read_secret_from_env(variable: &str) -> anyhow::Result<codec::Secret> {
    let value = std::env::var(variable).unwrap_or_default();
    anyhow::ensure!(!value.trim().is_empty(), "the environment variable {variable} is not set");
    Ok(codec::Secret::new(value.trim()))
}
