//! The directory in which `dev` keeps its state.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::Context;
use worker_proxy::engine::sql::DatabaseLocation;

use crate::keys::SigningKeys;

pub(super) fn get_database_location(data_directory: &Path) -> DatabaseLocation {
    DatabaseLocation::Sqlite(data_directory.join("gateway.db"))
}

/// Creates `data_directory` and the key if they are missing, so that `dev` and `token` work in either order.
pub(super) fn load_or_create_keys(data_directory: &Path) -> anyhow::Result<SigningKeys> {
    let path = data_directory.join("signing-key.pem");
    let create_key_file = || {
        DirBuilder::new().recursive(true).mode(0o700).create(data_directory)?;
        SigningKeys::create_if_missing(&path)
    };
    create_key_file().with_context(|| format!("cannot create a signing key in {}", data_directory.display()))?;
    SigningKeys::load(&[path])
}
