//! The releases being served. It has no method that lists them, because agents must not be discoverable.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use anyhow::anyhow;
use parking_lot::RwLock;
use tokio::task::spawn_blocking;
use worker_proxy::engine::sql::StoreError;

use crate::store::Store;
use crate::{
    live_policy::LivePolicy,
    name::AgentId,
    policy::read_secret_from_env,
    release::{CardSigner, Release, SignedCard, check_against_policy, read_directory, read_withdrawn_versions},
};

/// An agent's highest published version.
pub(crate) struct PublishedRelease {
    pub release: Release,
    pub hash: String,
    pub card: SignedCard,
    pub published_at: jiff::Timestamp,
}

pub(crate) struct Catalog {
    directory: Arc<PathBuf>,
    policy: Arc<LivePolicy>,
    store: Arc<Store>,
    card_signer: CardSigner,
    served_releases: RwLock<HashMap<AgentId, Arc<PublishedRelease>>>,
}

impl Catalog {
    pub(crate) async fn load(
        directory: PathBuf,
        policy: Arc<LivePolicy>,
        store: Arc<Store>,
        card_signer: CardSigner,
    ) -> anyhow::Result<Self> {
        let catalog =
            Self { directory: Arc::new(directory), policy, store, card_signer, served_releases: RwLock::default() };
        catalog.reload().await?;
        Ok(catalog)
    }

    pub(crate) fn get(&self, agent: &AgentId) -> Option<Arc<PublishedRelease>> {
        self.served_releases.read().get(agent).cloned()
    }

    /// Loads the directory, or the last valid set of releases if a file is invalid. An invalid file is an error only if
    /// the store has no such set.
    pub(crate) async fn reload(&self) -> anyhow::Result<()> {
        match self.load_directory().await {
            Err(error) if !error.is::<StoreError>() => {
                let Some(hashes) = self.store.get_last_valid_release_hashes().await? else { return Err(error) };
                tracing::error!("keeping the last valid releases: {error}");
                self.load_stored_releases(hashes).await
            }
            outcome => outcome,
        }
    }

    /// Serves the stored releases with these `hashes`, except those since withdrawn or disallowed by the policy.
    async fn load_stored_releases(&self, hashes: Vec<String>) -> anyhow::Result<()> {
        let directory = self.directory.clone();
        let withdrawn_versions = spawn_blocking(move || read_withdrawn_versions(&directory)).await?;
        let mut retained_releases = Vec::new();
        for hash in hashes {
            let release = self.store.get_release(&hash).await?;
            if let Err((_, message)) = check_against_policy(&self.policy.get_active().policy, &release) {
                tracing::error!("{} {} is not served: {message}", release.get_agent_id(), release.version);
            } else if !withdrawn_versions.contains(&(release.get_agent_id(), release.version.clone())) {
                retained_releases.push((release, hash));
            }
        }
        let releases: Vec<_> = retained_releases.iter().map(|(release, hash)| (release, hash.as_str())).collect();
        let publication_times =
            self.store.publish_releases(&releases).await?.map_err(|_| anyhow!("a recorded release has changed"))?;
        self.set_served_releases(&releases, publication_times)
    }

    async fn load_directory(&self) -> anyhow::Result<()> {
        let (directory, active_policy) = (self.directory.clone(), self.policy.get_active());
        let mut files = spawn_blocking(move || read_directory(&directory, Some(&active_policy.policy))).await??;
        files.retain(|file| file.is_published());
        let releases: Vec<_> = files.iter().map(|file| (&file.release, file.hash.as_str())).collect();
        let publication_times = self.store.publish_releases(&releases).await?.map_err(|index| {
            let release = &files[index].release;
            let message = format!(
                "{} {} was published with other content; give this a new version",
                release.get_agent_id(),
                release.version
            );
            files[index].build_error("version", message)
        })?;
        self.set_served_releases(&releases, publication_times)
    }

    fn set_served_releases(&self, releases: &[(&Release, &str)], publication_times: Vec<i64>) -> anyhow::Result<()> {
        // `releases` is sorted by version, so each agent's highest version is inserted last.
        let latest_releases: HashMap<_, _> = releases
            .iter()
            .zip(publication_times)
            .map(|entry @ ((release, _), _)| (release.get_agent_id(), entry))
            .collect();
        let mut served_releases = HashMap::new();
        for (agent, (&(release, hash), published_at)) in latest_releases {
            if let Some(Err(error)) = release.provider.api_key_env.as_deref().map(read_secret_from_env) {
                tracing::warn!("runs of {agent} will fail: {error}");
            }
            let card = self.card_signer.build_card(release, hash)?;
            let published_at = jiff::Timestamp::from_millisecond(published_at)?;
            served_releases.insert(
                agent,
                Arc::new(PublishedRelease { release: release.clone(), hash: hash.into(), card, published_at }),
            );
        }
        tracing::info!(agents = served_releases.len(), "releases loaded");
        *self.served_releases.write() = served_releases;
        Ok(())
    }
}
