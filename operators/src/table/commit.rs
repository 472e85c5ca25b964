//! Commits that are exclusive among processes and happen once per epoch.
//!
//! A commit reads every snapshot since its last one, to see that its epoch is not among them, and
//! then tries to publish exactly the next. So two runs of a job can never both commit an epoch.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blobflow_runtime::{Counter, Recovery};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::Snapshot;
use paimon::{CommitMessage, TableCommit};

use super::exclusive::Attempt;
use super::{Table, TableError, manifests};

/// Snapshots that are read at once.
const READ_AHEAD: usize = 16;
/// The longest pause after a lost race, in units of the time that the try took.
const LONGEST_BACKOFF: u32 = 8;

/// One commit user's commits to one table.
pub(crate) struct Committer {
    address: Table,
    user: String,
    /// The last epoch that an earlier run may have committed.
    recovered_epoch: u64,
    /// The newest snapshot that has been looked at, or 0.
    seen: i64,
    /// The user's last epoch up to there.
    committed_epoch: i64,
    snapshot: Counter,
    conflicts: Counter,
}

impl Committer {
    /// Refuses a table that holds more of this job than its state knows.
    pub(crate) async fn recover(
        address: &Table,
        table: Option<&paimon::Table>,
        recovery: &Recovery,
    ) -> Result<Self, TableError> {
        address.check_exclusive().await?;
        let mut this = Self {
            address: address.clone(),
            user: recovery.commit_user().to_owned(),
            recovered_epoch: recovery.epoch(),
            seen: 0,
            committed_epoch: 0,
            snapshot: recovery.context().counter("snapshot"),
            conflicts: recovery.context().counter("commit.conflicts"),
        };
        let Some(table) = table else { return Ok(this) };
        let latest = table.snapshot_manager().get_latest_snapshot_id().await;
        this.seen = latest.map_err(address.fault("read"))?.unwrap_or(0);
        let related = |it: &str| it == this.user || recovery.is_namesake(it);
        let last = last_among(table, 1..this.seen + 1, related).await;
        if let Some(last) = last.map_err(address.fault("read"))? {
            if last.commit_user() != this.user || last.commit_identifier() > recovery.epoch() as i64
            {
                let table = address.location().to_owned();
                return Err(TableError::AheadOfState { table, snapshot: last.id() });
            }
            this.note(&last);
        }
        Ok(this)
    }

    /// Commits `messages` unless `epoch` is there already.
    ///
    /// A lost race is tried again without limit, since it means that another commit went through.
    pub(crate) async fn commit(
        &mut self,
        table: &paimon::Table,
        epoch: u64,
        messages: Vec<CommitMessage>,
    ) -> Result<(), TableError> {
        let address = self.address.clone();
        let _turn = Turn::take(&address).await.map_err(address.fault("lock"))?;
        let known_epoch = self.committed_epoch;
        self.skip_ahead(table).await.map_err(address.fault("read"))?;
        let is_recovered = epoch <= self.recovered_epoch;
        let mut tries = 0;
        loop {
            self.catch_up(table).await.map_err(address.fault("read"))?;
            match self.committed_epoch.cmp(&(epoch as i64)) {
                std::cmp::Ordering::Less if self.committed_epoch == known_epoch => {}
                std::cmp::Ordering::Equal if is_recovered || tries > 0 => return Ok(()),
                _ => return Err(TableError::Superseded(address.location().to_owned())),
            }
            let (started, attempt) = (Instant::now(), Attempt::after(self.seen));
            let commit = TableCommit::new(address.for_attempt(table, &attempt)?, self.user.clone());
            // This also checks that the files are still there, which scans the table.
            let result = if is_recovered && tries == 0 {
                commit.filter_and_commit(vec![(epoch as i64, messages.clone())]).await.map(drop)
            } else {
                commit.commit_with_identifier(messages.clone(), epoch as i64).await
            };
            let Err(error) = result else {
                (self.seen, self.committed_epoch) = (self.seen + 1, epoch as i64);
                self.snapshot.set(self.seen.cast_unsigned());
                // The rows are in, and a later commit tries this again.
                if let Err(error) = Box::pin(manifests::merge_if_due(table, self.seen)).await {
                    tracing::warn!(%error, "cannot merge the table's manifests");
                }
                return Ok(());
            };
            let took = started.elapsed();
            let winner = match attempt.was_published() {
                true => read(table, self.seen + 1).await.ok().flatten(),
                false => None,
            };
            let Some(winner) = winner else { return Err(address.fault("commit to")(error)) };
            tries += 1;
            // Our own snapshot is in the way if the answer to its request was lost.
            if winner.commit_user() != self.user {
                self.conflicts.add(1);
                discard(table, attempt.manifests()).await;
                let longest = took.min(Duration::from_secs(5)) * LONGEST_BACKOFF.min(2 * tries);
                tokio::time::sleep(longest.mul_f64(fastrand::f64())).await;
            }
        }
    }

    /// Reads up to the snapshot that the hint names, many at once.
    async fn skip_ahead(&mut self, table: &paimon::Table) -> paimon::Result<()> {
        // The crate would list every snapshot whenever the hint is one behind.
        let hint = table.file_io().new_input(&format!("{}/snapshot/LATEST", table.location()))?;
        let hint =
            hint.read().await.ok().and_then(|it| str::from_utf8(&it).ok()?.trim().parse().ok());
        let latest = match hint {
            Some(id) if read(table, id).await?.is_some() => id,
            _ => table.snapshot_manager().get_latest_snapshot_id().await?.unwrap_or(0),
        };
        let own = last_among(table, self.seen + 1..latest + 1, |user| user == self.user).await?;
        own.iter().for_each(|snapshot| self.note(snapshot));
        self.seen = self.seen.max(latest);
        Ok(())
    }

    async fn catch_up(&mut self, table: &paimon::Table) -> paimon::Result<()> {
        while let Some(snapshot) = read(table, self.seen + 1).await? {
            self.seen += 1;
            self.note(&snapshot);
        }
        Ok(())
    }

    fn note(&mut self, snapshot: &Snapshot) {
        if snapshot.commit_user() == self.user {
            self.committed_epoch = snapshot.commit_identifier();
            self.snapshot.set(snapshot.id().cast_unsigned());
        }
    }
}

impl Table {
    /// The table as one try at a commit sees it.
    fn for_attempt(
        &self,
        table: &paimon::Table,
        attempt: &Arc<Attempt>,
    ) -> Result<paimon::Table, TableError> {
        let (identifier, location) = (self.identifier.clone(), self.location.clone());
        let io = self.file_io(Some(attempt.clone()))?;
        let table = paimon::Table::new(io, identifier, location, table.schema().clone(), None);
        Ok(table.copy_with_options(HashMap::from([("commit.max-retries".into(), "0".into())])))
    }
}

/// Deletes the manifests of a snapshot that can never be published.
async fn discard(table: &paimon::Table, manifests: Vec<String>) {
    let delete = async |name| {
        let _ = table.file_io().delete_file(&format!("{}/manifest/{name}", table.location())).await;
    };
    futures::future::join_all(manifests.into_iter().map(delete)).await;
}

/// The part of a data file's name that says whose it is. A commit user ends in its random part.
pub(crate) fn file_tag(commit_user: &str) -> String {
    let random = commit_user.rsplit('.').next().unwrap_or_default();
    format!("blobflow-{random:.12}-")
}

pub(super) async fn read(table: &paimon::Table, id: i64) -> paimon::Result<Option<Snapshot>> {
    let path = format!("{}/snapshot/snapshot-{id}", table.location());
    match table.file_io().new_input(&path)?.read().await {
        Ok(json) => serde_json::from_slice(&json).map_err(|cause| paimon::Error::DataInvalid {
            message: format!("{path} is not a snapshot"),
            source: Some(cause.into()),
        }),
        Err(paimon::Error::IoUnexpected { source, .. })
            if source.kind() == opendal::ErrorKind::NotFound =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The newest snapshot whose commit user is `wanted`, of those in `ids` that have not expired.
async fn last_among(
    table: &paimon::Table,
    ids: std::ops::Range<i64>,
    wanted: impl Fn(&str) -> bool,
) -> paimon::Result<Option<Snapshot>> {
    let mut snapshots = stream::iter(ids.rev()).map(|id| read(table, id)).buffered(READ_AHEAD);
    while let Some(Some(snapshot)) = snapshots.try_next().await? {
        if wanted(snapshot.commit_user()) {
            return Ok(Some(snapshot));
        }
    }
    Ok(None)
}

/// A local table's commit lock. Publishing is exclusive without it, but rivals would waste work.
struct Turn(File);

impl Turn {
    async fn take(table: &Table) -> io::Result<Option<Self>> {
        if table.object().is_some() {
            return Ok(None);
        }
        fs::create_dir_all(table.own_folder())?;
        let lock = File::create(table.own_folder().join(".commit-lock"))?;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Some(Self(lock))),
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
