//! Connections, the file lock and migrations: everything that differs between SQLite and PostgreSQL at start-up.

use std::fmt;
use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, anyhow, bail};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{AnyPool, SqlStr};
use url::Url;

const MIGRATIONS: &[(&str, &str)] = &[("runs", include_str!("../../../migrations/0001_runs.sql"))];
const SQLITE_READER_COUNT: u32 = 4;
const SQLITE_SESSION_SQL: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
const POSTGRES_CONNECTION_COUNT: u32 = 16;
/// An owner that is partitioned in the middle of a transaction must not keep its runs locked against adoption.
const POSTGRES_SESSION_SQL: &str = "SET idle_in_transaction_session_timeout = '10s'";

/// The address of a database. `Display` leaves out the password.
#[derive(Clone)]
pub enum DatabaseLocation {
    /// A file, which one owner uses at a time.
    Sqlite(PathBuf),
    /// A server, which several owners can share.
    Postgres(Url),
}

impl DatabaseLocation {
    pub(super) fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }
}

impl FromStr for DatabaseLocation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => {
                Ok(Self::Postgres(text.parse().context("the database URL is malformed")?))
            }
            Some(("sqlite", path)) => Ok(Self::Sqlite(path.into())),
            Some((scheme, _)) => {
                bail!("{scheme:?} databases are not supported: give a postgres:// URL or a file's path")
            }
            None => Ok(Self::Sqlite(text.into())),
        }
    }
}

impl fmt::Display for DatabaseLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => write!(f, "postgres://{}{}", url.host_str().unwrap_or_default(), url.path()),
        }
    }
}

/// Returns the writer pool and the reader pool.
pub(super) async fn connect_pools(location: &DatabaseLocation) -> anyhow::Result<(AnyPool, AnyPool)> {
    sqlx::any::install_default_drivers();
    let pools = async {
        anyhow::Ok(match location {
            // SQLite has one writer. The queue for a single connection is fair; SQLite's busy handler is not.
            DatabaseLocation::Sqlite(path) => {
                (connect_sqlite(path, 1).await?, connect_sqlite(path, SQLITE_READER_COUNT).await?)
            }
            DatabaseLocation::Postgres(url) => {
                let options = build_pool_options(POSTGRES_CONNECTION_COUNT, POSTGRES_SESSION_SQL);
                let pool = options.connect(url.as_str()).await?;
                (pool.clone(), pool)
            }
        })
    };
    pools.await.with_context(|| format!("cannot open the database {location}"))
}

async fn connect_sqlite(path: &Path, connection_count: u32) -> anyhow::Result<AnyPool> {
    let file_url = Url::from_file_path(std::path::absolute(path)?).map_err(|()| anyhow!("its path is unusable"))?;
    let options = build_pool_options(connection_count, SQLITE_SESSION_SQL).test_before_acquire(false);
    Ok(options.connect(&format!("sqlite://{}", file_url.path())).await?)
}

fn build_pool_options(connection_count: u32, session_sql: &'static str) -> AnyPoolOptions {
    AnyPoolOptions::new().max_connections(connection_count).after_connect(move |connection, _| {
        Box::pin(async move { sqlx::raw_sql(session_sql).execute(connection).await.map(drop) })
    })
}

pub(super) async fn run_migrations(pool: &AnyPool, location: &DatabaseLocation) -> anyhow::Result<()> {
    let migrations = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
        Migration::new(version, (*name).into(), MigrationType::Simple, SqlStr::from_static(sql), false)
    });
    let migrator = Migrator::with_migrations(migrations.collect());
    migrator.run(pool).await.with_context(|| format!("cannot migrate {location}"))
}

/// For SQLite, creates the database file with mode 0600 and returns the lock that excludes other owners.
pub(super) fn lock_database_file(location: &DatabaseLocation) -> anyhow::Result<Option<File>> {
    let DatabaseLocation::Sqlite(path) = location else { return Ok(None) };
    let open_file = |path: &Path| File::options().create(true).append(true).mode(0o600).open(path);
    let lock_file = || {
        path.parent().map(std::fs::create_dir_all).transpose()?;
        let lock = open_file(&path.with_added_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(open_file(path).map(|_| Some(lock))?),
            Err(TryLockError::WouldBlock) => bail!("another gateway is using it; several gateways need PostgreSQL"),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    };
    lock_file().with_context(|| format!("cannot use {location}"))
}
