//! Commits that are exclusive among processes and happen once per epoch.

use std::fs::{self, File, TryLockError};
use std::io;
use std::time::Duration;

use blobflow_runtime::{Counter, Recovery};
use paimon::spec::Snapshot;
use paimon::{CommitMessage, TableCommit};

use super::{Table, TableError};

/// One commit user's commits to one table.
pub(crate) struct Committer {
    address: Table,
    user: String,
    /// The last epoch that an earlier run may have committed.
    recovered_epoch: u64,
    snapshot: Counter,
}

impl Committer {
    /// Refuses a table that holds more of this job than its state knows.
    pub(crate) async fn recover(
        address: &Table,
        table: Option<&paimon::Table>,
        recovery: &Recovery,
    ) -> Result<Self, TableError> {
        let (user, recovered_epoch) = (recovery.commit_user().to_owned(), recovery.epoch());
        let snapshot = recovery.context().counter("snapshot");
        let related = |it: &str| it == user || recovery.is_namesake(it);
        if let Some(table) = table
            && let Some(last) = last_by(table, related).await.map_err(address.fault("read"))?
        {
            if last.commit_user() != user || last.commit_identifier() > recovered_epoch as i64 {
                let table = address.location().to_owned();
                return Err(TableError::AheadOfState { table, snapshot: last.id() });
            }
            snapshot.set(last.id().cast_unsigned());
        }
        Ok(Self { address: address.clone(), user, recovered_epoch, snapshot })
    }

    /// Commits `messages` unless `epoch` is there already.
    pub(crate) async fn commit(
        &self,
        table: &paimon::Table,
        epoch: u64,
        messages: Vec<CommitMessage>,
    ) -> Result<(), TableError> {
        let _turn = Turn::take(&self.address).await.map_err(self.address.fault("lock"))?;
        let commit = TableCommit::new(table.clone(), self.user.clone());
        let publish = async {
            // Filtering scans the table, so it is kept for the one epoch that can be a repeat.
            if epoch <= self.recovered_epoch {
                commit.filter_and_commit(vec![(epoch as i64, messages)]).await?;
            } else {
                commit.commit_with_identifier(messages, epoch as i64).await?;
            }
            last_by(table, |user| user == self.user).await
        };
        let snapshot = publish.await.map_err(self.address.fault("commit to"))?;
        self.snapshot.set(snapshot.map_or(0, |snapshot| snapshot.id().cast_unsigned()));
        Ok(())
    }
}

/// The part of a data file's name that says whose it is. A commit user ends in its random part.
pub(crate) fn file_tag(commit_user: &str) -> String {
    let random = commit_user.rsplit('.').next().unwrap_or_default();
    format!("blobflow-{random:.12}-")
}

/// The newest snapshot whose commit user is `wanted`.
pub(crate) async fn last_by(
    table: &paimon::Table,
    wanted: impl Fn(&str) -> bool,
) -> paimon::Result<Option<Snapshot>> {
    let snapshots = table.snapshot_manager();
    for id in (1..=snapshots.get_latest_snapshot_id().await?.unwrap_or(0)).rev() {
        match snapshots.get_snapshot(id).await {
            Ok(snapshot) if wanted(snapshot.commit_user()) => return Ok(Some(snapshot)),
            Ok(_) => {}
            Err(_) if snapshots.earliest_snapshot_id().await? > Some(id) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// The table's commit lock. Publishing is exclusive without it, but rivals would then spend their
/// limited retries on each other.
struct Turn(File);

impl Turn {
    async fn take(table: &Table) -> io::Result<Self> {
        fs::create_dir_all(table.own_folder())?;
        let lock = File::create(table.own_folder().join(".commit-lock"))?;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self(lock)),
                Err(TryLockError::Error(error)) => return Err(error),
                // A blocking lock could not be cancelled.
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being spawned shares the descriptor.
        let _ = self.0.unlock();
    }
}
