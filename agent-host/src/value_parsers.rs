//! Value parsers for the flags of several modules.

use anyhow::bail;
use std::time::Duration;

/// Parses a number of seconds, which may have a fraction.
pub(crate) fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    const SECONDS_PER_YEAR: f64 = 365.0 * 24.0 * 3600.0;
    match text.parse()? {
        seconds @ 0.0..=SECONDS_PER_YEAR => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("expected a number of seconds from 0 to {SECONDS_PER_YEAR}"),
    }
}

/// Parses `NAME=VALUE`, an environment variable for a child process.
pub(crate) fn parse_env_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
