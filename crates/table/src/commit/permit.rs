//! Takes the right to commit away from a writer, which may be paused anywhere.
//!
//! A writer reads the latest snapshot, confirms its right, and publishes exactly the next one.
//! Whoever takes the right away then publishes an empty snapshot. So a commit that was confirmed
//! earlier is either in the table by then, or finds its id taken and has to confirm again.

use blobflow_runtime::BoxError;
use bytes::Bytes;
use futures::future::BoxFuture;
use paimon::spec::{CommitKind, Snapshot};

use crate::base::names::FENCE_USER;
use crate::metadata::manifests::{self, Delta};
use crate::metadata::snapshots;
use crate::{Table, TableError};

/// The writers whose uncommitted files may be taken from them, because they can write them again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Revocable {
    /// Every retry.
    Retries,
    /// Every compaction, erasure and edit.
    Rewrites,
}

impl Revocable {
    /// The file in `blobflow/` that each revocation changes.
    fn name(self) -> &'static str {
        match self {
            Self::Retries => ".fence-retry",
            Self::Rewrites => ".fence-upkeep",
        }
    }
}

/// The right to commit the files that are written after it was taken.
#[derive(Clone)]
pub struct Permit {
    writers: Revocable,
    last_revocation: Option<Bytes>,
}

impl Permit {
    /// It holds until the next [`Table::revoke`].
    pub async fn take(table: &Table, writers: Revocable) -> Result<Self, TableError> {
        Ok(Self { writers, last_revocation: table.read_own(writers.name()).await? })
    }

    /// Fails if it is revoked, which also explains why an uncommitted file is gone.
    pub async fn confirm(&self, table: &Table) -> Result<(), TableError> {
        match self.is_revoked(table).await? {
            true => Err(TableError::Revoked(table.location().to_owned())),
            false => Ok(()),
        }
    }

    /// Call it after reading the snapshot that the commit builds on.
    pub(crate) async fn is_revoked(&self, table: &Table) -> Result<bool, TableError> {
        Ok(table.read_own(self.writers.name()).await? != self.last_revocation)
    }
}

impl Table {
    /// Once it returns, no file that these `writers` had begun before the call is committed any more.
    #[doc(hidden)]
    pub async fn revoke(&self, writers: Revocable) -> Result<(), TableError> {
        self.write_own(writers.name(), uuid::Uuid::new_v4().to_string().into()).await?;
        self.fence().await
    }

    /// Makes sure that the id after the latest snapshot's is taken.
    pub(crate) async fn fence(&self) -> Result<(), TableError> {
        let Some(table) = self.load().await? else { return Ok(()) };
        let latest = async || snapshots::span(&table).await.map_err(self.fault("read"));
        let id = latest().await?.1;
        match publish_nothing(&table, id).await {
            Err(error) if latest().await?.1 <= id => Err(self.fault("commit to")(error)),
            _ => Ok(()),
        }
    }
}

/// Publishes an empty snapshot after `id`, unless another writer is first.
fn publish_nothing(table: &paimon::Table, id: i64) -> BoxFuture<'_, Result<bool, BoxError>> {
    Box::pin(async move {
        let nothing = Delta::nothing(FENCE_USER);
        if id == 0 {
            return Ok(manifests::publish(table, &before_the_first(), &[], &nothing).await?);
        }
        let latest = snapshots::expect(table, id).await?;
        let base = snapshots::manifests_of(table, &latest).await?;
        Ok(manifests::publish(table, &latest, &base, &nothing).await?)
    })
}

fn before_the_first() -> Snapshot {
    Snapshot::builder()
        .version(3)
        .id(0)
        .schema_id(0)
        .base_manifest_list(String::new())
        .delta_manifest_list(String::new())
        .commit_user(String::new())
        .commit_identifier(0)
        .commit_kind(CommitKind::APPEND)
        .time_millis(0)
        .total_record_count(Some(0))
        .build()
}
