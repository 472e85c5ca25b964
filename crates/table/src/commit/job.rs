//! A job that commits edits, whose rows are its only record of what is done.

use blobflow_runtime::Recovery;

use super::committer::last_among;
use crate::metadata::snapshots::span;
use crate::{Permit, Revocable, Table, TableError};

/// A job whose own files go into the commit of an edit.
#[derive(Clone)]
pub struct CommittingJob {
    pub(crate) commit_user: String,
    /// The right to commit those files.
    pub permit: Permit,
}

impl CommittingJob {
    /// Starts an attempt of a retry, and gives the job's last snapshot.
    pub async fn start(
        address: &Table,
        recovery: &Recovery,
    ) -> Result<(Self, Option<i64>), TableError> {
        address.check_exclusive().await?;
        let (table, commit_user) = (address.open().await?, recovery.commit_user().to_owned());
        let (first, latest) = span(&table).await.map_err(address.fault("read"))?;
        let last = last_among(&table, first..latest + 1, |user| user == commit_user).await;
        let last = last.map_err(address.fault("read"))?.map(|snapshot| snapshot.id());
        address.note_state_place(recovery).await?;
        Ok((Self { commit_user, permit: Permit::take(address, Revocable::Retries).await? }, last))
    }
}
