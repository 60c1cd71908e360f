//! Reads and checks a directory of release files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use codec::{RunConfig, RunId, Secret};
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;

use super::definition::{PARTNER_OPERATION, Release, ReleaseStatus, Version};
use crate::{
    name::AgentId,
    policy::GatewayPolicy,
    yaml::{self, YamlFileError},
};

pub(crate) struct ReleaseFile {
    pub release: Release,
    pub hash: String,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl ReleaseFile {
    fn read(path: PathBuf, policy: Option<&GatewayPolicy>) -> Result<Self, YamlFileError> {
        let bytes = yaml::read_file(&path)?;
        let release: Release = yaml::parse_file(&path, &bytes)?;
        let file = Self { hash: release.compute_content_hash(), release, path, bytes };
        // A release that is not served may be unfinished, or name what the policy no longer allows.
        if file.is_published() {
            let result = check_release(&file.release)
                .and_then(|()| policy.map_or(Ok(()), |policy| check_against_policy(policy, &file.release)));
            result.map_err(|(key, message)| file.build_error(key, message))?;
        }
        Ok(file)
    }

    pub(crate) fn is_published(&self) -> bool {
        self.release.status == ReleaseStatus::Published
    }

    /// Builds an error that names the line of the top-level `key`.
    pub(crate) fn build_error(&self, key: &str, message: String) -> YamlFileError {
        let keys =
            yaml::parse_file::<BTreeMap<String, Spanned<IgnoredAny>>>(&self.path, &self.bytes).unwrap_or_default();
        YamlFileError::new(&self.path, keys.get(key).map(|value| value.referenced.line()), message)
    }
}

/// A top-level key, and the error message for its value.
type FieldError = (&'static str, String);

fn check_release(release: &Release) -> Result<(), FieldError> {
    if release.skills.is_empty() || release.skills.iter().any(|skill| skill.tags.is_empty()) {
        return Err(("skills", "a card needs at least one skill, and each skill a tag".into()));
    }
    if !release.connections.is_empty() && !release.operations.contains(&PARTNER_OPERATION) {
        return Err(("connections", format!("calling a partner needs {} under `operations`", PARTNER_OPERATION)));
    }
    // The variable's name is a placeholder for the key, which is read only when a run starts.
    let key = Secret::new(release.provider.api_key_env.clone().unwrap_or_default());
    let config = RunConfig::new(RunId::random(), release.provider.to_byok_provider(key));
    config.validate().map_err(|failure| ("provider", failure.message.replace("byokProviderConfiguration", "provider")))
}

pub(crate) fn check_against_policy(policy: &GatewayPolicy, release: &Release) -> Result<(), FieldError> {
    let tenant = &release.tenant;
    if !policy.has_tenant(tenant) {
        Err(("tenant", format!("the policy has no tenant {tenant}")))
    } else if let Some(variable) =
        release.provider.api_key_env.as_ref().filter(|name| !policy.allows_api_key_env(tenant, name))
    {
        Err(("provider", format!("{variable} is not in the apiKeyEnv list of tenant {tenant}")))
    } else if let Some(name) = release.connections.iter().find(|name| policy.get_outbound(tenant, name).is_none()) {
        Err(("connections", format!("the policy gives tenant {tenant} no outbound connection {name}")))
    } else {
        Ok(())
    }
}

/// Every release under `directory`, sorted by agent and version, or the first error.
pub(crate) fn read_directory(
    directory: &Path,
    policy: Option<&GatewayPolicy>,
) -> Result<Vec<ReleaseFile>, YamlFileError> {
    let files = yaml::list_files(directory)?.into_iter().map(|path| ReleaseFile::read(path, policy));
    let mut files = files.collect::<Result<Vec<_>, _>>()?;
    let get_sort_key = |file: &ReleaseFile| (file.release.get_agent_id(), file.release.version.clone());
    files.sort_by_cached_key(get_sort_key);
    if let Some([first, second]) =
        files.array_windows().find(|[first, second]| get_sort_key(first) == get_sort_key(second))
    {
        let (agent, version) = get_sort_key(second);
        return Err(second.build_error("version", format!("{agent} {version} is also in {}", first.path.display())));
    }
    Ok(files)
}

/// The versions that are marked `Withdrawn` under `directory`. Invalid files are skipped.
pub(crate) fn read_withdrawn_versions(directory: &Path) -> BTreeSet<(AgentId, Version)> {
    let files = yaml::list_files(directory).into_iter().flatten().filter_map(|path| ReleaseFile::read(path, None).ok());
    let withdrawn_releases =
        files.map(|file| file.release).filter(|release| release.status == ReleaseStatus::Withdrawn);
    withdrawn_releases.map(|release| (release.get_agent_id(), release.version)).collect()
}
