//! The `EARLIEST` hint, which keeps a commit from taking the id of an expired snapshot.
//!
//! A writer that stalls can find its next id free again, and no reader would ever see a snapshot
//! that it published there. So expiry raises the hint before it deletes a snapshot, and a writer
//! reads the hint after it has published one.

use blobflow_runtime::BoxError;
use blobflow_storage::{Object, rejects_the_condition};
use opendal::{ErrorKind, Metadata};

use crate::Table;
use crate::commit::turn::Turn;
use crate::metadata::snapshots;

impl Table {
    /// Makes `id` the earliest snapshot, unless a later one is already.
    pub(crate) async fn raise_earliest(
        &self,
        table: &paimon::Table,
        id: i64,
    ) -> Result<(), BoxError> {
        if let Some(folder) = self.object() {
            return raise_in_bucket(table, &folder.join("snapshot/EARLIEST"), id).await;
        }
        let _turn = Turn::take(self).await?;
        if snapshots::earliest(table).await? < id {
            let path = format!("{}/snapshot/EARLIEST", self.location());
            self.write_whole(&path, id.to_string().into()).await?;
        }
        Ok(())
    }
}

/// Replaces only the hint that it has compared with, or a late request could lower a newer one.
async fn raise_in_bucket(table: &paimon::Table, hint: &Object, id: i64) -> Result<(), BoxError> {
    let (storage, mut refused) = (hint.operator(), None);
    loop {
        let old = match storage.stat(&hint.key).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        if snapshots::earliest(table).await? >= id {
            return Ok(());
        }
        let write = storage.write_with(&hint.key, id.to_string());
        let written = match old.as_ref().map(Metadata::etag) {
            None => hint.create(id.to_string().into()).await,
            Some(Some(tag)) if refused.as_deref() != Some(tag) => {
                write.if_match(tag).await.map(drop)
            }
            // The store has refused a condition that holds, so it knows none but "if absent".
            Some(_) => return Ok(write.await.map(drop)?),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::ConditionNotMatch => {}
            Err(error) if old.is_some() && rejects_the_condition(&error) => {}
            written => return Ok(written?),
        }
        refused = old.and_then(|old| old.etag().map(str::to_owned));
    }
}
