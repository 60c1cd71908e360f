//! The stored versions of published releases.

use sqlx::Row;
use worker_proxy::engine::sql::{get_unix_millis, read_json_column};

use super::handle::{Result, Store};
use crate::release::Release;

impl Store {
    /// Returns the release with `hash`, even if its file is gone.
    pub(crate) async fn get_release(&self, hash: &str) -> Result<Release> {
        let query = sqlx::query("SELECT body FROM releases WHERE hash = $1").bind(hash);
        read_json_column(&query.fetch_one(&self.reader).await?, "body")
    }

    /// Returns the hashes of the last successful [`Self::publish_releases`], in order, or `None` if there was none.
    pub(crate) async fn get_last_valid_release_hashes(&self) -> Result<Option<Vec<String>>> {
        let row = sqlx::query("SELECT hashes FROM last_good_releases").fetch_optional(&self.reader).await?;
        row.map(|row| read_json_column(&row, "hashes")).transpose()
    }

    /// Records all of these releases, each given with its hash, as the last good set.
    /// Returns when each was first published.
    /// If a version is stored with other content, records none and returns its index.
    pub(crate) async fn publish_releases(
        &self,
        releases: &[(&Release, &str)],
    ) -> Result<std::result::Result<Vec<i64>, usize>> {
        let mut transaction = self.writer.begin().await?;
        let mut publication_times = Vec::with_capacity(releases.len());
        for (index, (release, hash)) in releases.iter().enumerate() {
            let insert_query = sqlx::query(
                "INSERT INTO releases (tenant, name, version, hash, body, published_at) VALUES ($1, $2, $3, $4, $5, $6) \
                 ON CONFLICT DO NOTHING",
            );
            let select_query =
                sqlx::query("SELECT hash, published_at FROM releases WHERE tenant = $1 AND name = $2 AND version = $3");
            let [insert_query, select_query] = [insert_query, select_query].map(|query| {
                query.bind(release.tenant.as_str()).bind(release.name.as_str()).bind(release.version.to_string())
            });
            insert_query
                .bind(*hash)
                .bind(serde_json::to_string(release)?)
                .bind(get_unix_millis())
                .execute(&mut *transaction)
                .await?;
            let row = select_query.fetch_one(&mut *transaction).await?;
            if row.try_get::<String, _>("hash")? != *hash {
                return Ok(Err(index));
            }
            publication_times.push(row.try_get("published_at")?);
        }
        let hashes: Vec<_> = releases.iter().map(|(_, hash)| hash).collect();
        sqlx::query(
            "INSERT INTO last_good_releases (id, hashes) VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET hashes = $1",
        )
        .bind(serde_json::to_string(&hashes)?)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(Ok(publication_times))
    }
}
