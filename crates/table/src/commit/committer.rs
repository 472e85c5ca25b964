//! Commits that are exclusive among processes and happen once per epoch.
//!
//! A commit reads every snapshot since its last one, to see that its epoch is not among them, and
//! then tries to publish exactly the next. So two runs of a job can never both commit an epoch. All
//! else that a commit rests on is confirmed between those two steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use blobflow_runtime::{Counter, Recovery};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::Snapshot;
use paimon::{CommitMessage, TableCommit};

use super::key_writer::KeyWriter;
use super::last_commit::{ExpiredCommit, LastCommit, is_listed};
use super::turn::Turn;
use crate::base::names::is_rival;
use crate::metadata::manifests;
use crate::metadata::snapshots::{check_latest, earliest, hint, latest_id, read, span};
use crate::store::exclusive::Attempt;
use crate::{Table, TableError};

/// Snapshots that are read at once.
const READ_AHEAD: usize = 16;
/// The longest pause after a lost race, in units of the time that the try took.
const LONGEST_BACKOFF: u32 = 8;

/// How long to wait before a commit counts as done. Other engines check that a snapshot's name is
/// free and then rename their file onto it, which can overwrite ours a moment after we publish.
pub(crate) const RENAME_GRACE: Duration = Duration::from_millis(200);

/// One commit user's commits to one table.
pub struct Committer {
    address: Table,
    user: String,
    /// The last epoch that an earlier run may have committed.
    recovered_epoch: u64,
    /// The newest snapshot that has been looked at, or 0.
    seen: i64,
    /// The last epoch that this commit user committed, up to the snapshot `seen`.
    committed_epoch: i64,
    /// The table and the job's last commit to it.
    last: Option<(paimon::Table, LastCommit)>,
    /// Whether a snapshot of another engine has been seen.
    has_rivals: AtomicBool,
    key_writer: Option<KeyWriter>,
    snapshot: Counter,
    conflicts: Counter,
}

impl Committer {
    /// Resumes after a restart. Fails if the table has commits of this job that the job's state
    /// does not know.
    pub fn recover<'a>(
        address: &'a Table,
        table: Option<&'a paimon::Table>,
        recovery: &'a Recovery,
    ) -> BoxFuture<'a, Result<Self, TableError>> {
        Box::pin(async move {
            address.check_exclusive().await?;
            let mut this = Self {
                address: address.clone(),
                user: recovery.commit_user().to_owned(),
                recovered_epoch: recovery.epoch(),
                seen: 0,
                committed_epoch: 0,
                last: None,
                has_rivals: AtomicBool::new(false),
                key_writer: None,
                snapshot: recovery.context().counter("snapshot").gauge(),
                conflicts: recovery.context().counter("commit.conflicts"),
            };
            let Some(table) = table else { return Ok(this) };
            check_latest(table, false).await.map_err(address.fault("read"))?;
            this.seen = latest_id(table).await.map_err(address.fault("read"))?;
            let is_ahead = |user: &str, epoch: u64| match user == recovery.commit_user() {
                true => epoch > recovery.epoch(),
                false => recovery.is_namesake(user),
            };
            let ahead = |snapshot| TableError::AheadOfState {
                table: address.location().to_owned(),
                snapshot,
            };
            let related = |user: &str| this.is_own(user) || recovery.is_namesake(user);
            let first = earliest(table).await.map_err(address.fault("read"))?;
            let last = last_among(table, first..this.seen + 1, related).await;
            if let Some(last) = last.map_err(address.fault("read"))? {
                if is_ahead(last.commit_user(), last.commit_identifier().cast_unsigned()) {
                    return Err(ahead(last.id()));
                }
                this.note(&last);
            }
            let earliest = earliest(table).await.map_err(address.fault("read"))?;
            for record in ExpiredCommit::of_job(address, &this.user).await? {
                if is_ahead(&record.user, record.epoch) {
                    return Err(ahead(record.snapshot));
                }
                this.note_expired(&record);
            }
            for record in LastCommit::of_job(address, &this.user).await? {
                // A snapshot that is gone without having expired was rolled back.
                if record.snapshot < earliest && is_ahead(&record.user, record.epoch) {
                    return Err(ahead(record.snapshot));
                }
                if record.user == this.user && record.epoch <= recovery.epoch() {
                    this.snapshot.set(this.snapshot.get().max(record.snapshot.cast_unsigned()));
                    this.last = Some((table.clone(), record));
                }
            }
            address.note_state_place(recovery).await?;
            Ok(this)
        })
    }

    /// Makes the job the one writer of a primary-key table.
    pub async fn claim_keys(&mut self) -> Result<(), TableError> {
        self.key_writer = Some(KeyWriter::claim(&self.address, &self.user).await?);
        Ok(())
    }

    /// The id of the job's last snapshot, or 0.
    pub fn last_snapshot(&self) -> i64 {
        self.snapshot.get().cast_signed()
    }

    /// The rows of the job's commits in all its runs, as far as the table remembers.
    pub fn rows(&self) -> u64 {
        self.last.as_ref().map_or(0, |(_, last)| last.rows)
    }

    /// Commits `messages`, which hold this many rows, unless `epoch` is there already.
    pub fn commit<'a>(
        &'a mut self,
        table: &'a paimon::Table,
        epoch: u64,
        messages: Vec<CommitMessage>,
        rows: u64,
    ) -> BoxFuture<'a, Result<(), TableError>> {
        Box::pin(async move {
            let (address, last) = (self.address.clone(), self.last.as_ref().map(|it| &it.1));
            if last.is_some_and(|last| last.epoch == epoch) {
                return Ok(());
            }
            let is_recovered = epoch <= self.recovered_epoch;
            let is_unknown = is_recovered && self.committed_epoch < epoch.cast_signed();
            if !(is_unknown && is_listed(table, &messages).await.map_err(address.fault("read"))?) {
                self.publish(table, epoch, &messages, is_recovered).await?;
            }
            self.conclude(table, epoch, &messages, rows).await
        })
    }

    async fn conclude(
        &mut self,
        table: &paimon::Table,
        epoch: u64,
        messages: &[CommitMessage],
        rows: u64,
    ) -> Result<(), TableError> {
        let (snapshot, rows) = (self.last_snapshot(), self.rows() + rows);
        let record = LastCommit::new(&self.user, epoch, snapshot, rows, messages);
        self.remember(table, record.map_err(self.address.fault("commit to"))?).await?;
        if self.has_rivals.load(Relaxed) {
            tokio::time::sleep(RENAME_GRACE).await;
        }
        Ok(())
    }

    async fn remember(
        &mut self,
        table: &paimon::Table,
        record: LastCommit,
    ) -> Result<(), TableError> {
        self.last.insert((table.clone(), record)).1.write(&self.address).await
    }

    /// The id of the job's last snapshot, if another writer has put its own in that place.
    async fn replaced_snapshot(&self) -> Result<Option<i64>, TableError> {
        let Some((table, last)) = &self.last else { return Ok(None) };
        let found = read(table, last.snapshot).await.map_err(self.address.fault("read"))?;
        Ok(found.filter(|it| !self.is_own(it.commit_user())).map(|it| it.id()))
    }

    /// Commits the last epoch again if it was lost with its snapshot.
    pub fn repair(&mut self) -> BoxFuture<'_, Result<(), TableError>> {
        Box::pin(async move {
            let replaced = self.replaced_snapshot().await?;
            let Some((snapshot, (table, mut last))) = replaced.zip(self.last.clone()) else {
                return Ok(());
            };
            let address = self.address.clone();
            let messages = last.messages().map_err(address.fault("recover a commit to"))?;
            // No snapshot has id 0, so this commit is not reported as replaced again.
            last.snapshot = 0;
            // A later snapshot may have been built on ours before it was replaced.
            if !is_listed(&table, &messages).await.map_err(address.fault("read"))? {
                tracing::warn!(
                    snapshot,
                    "another writer replaced this job's snapshot; committing again"
                );
                self.committed_epoch = 0;
                match self.publish(&table, last.epoch, &messages, true).await {
                    Err(TableError::FilesGone { .. }) => tracing::warn!(
                        "its files are gone, as after a rollback; start a new job to write its rows again"
                    ),
                    published => last.snapshot = published.map(|()| self.last_snapshot())?,
                }
            }
            self.remember(&table, last).await
        })
    }

    /// Publishes the next snapshot. Conflicts are retried without limit, since each means that
    /// another commit succeeded.
    async fn publish(
        &mut self,
        table: &paimon::Table,
        epoch: u64,
        messages: &[CommitMessage],
        is_recovered: bool,
    ) -> Result<(), TableError> {
        let address = self.address.clone();
        let _turn = Turn::take(&address).await?;
        let known_epoch = self.committed_epoch;
        self.skip_ahead(table).await?;
        if self.has_rivals.load(Relaxed) {
            // Their lists have no seal, and the commit copies them into one that has.
            check_latest(table, false).await.map_err(address.fault("read"))?;
        }
        let mut tries = 0;
        loop {
            self.catch_up(table).await.map_err(address.fault("read"))?;
            match self.committed_epoch.cmp(&(epoch as i64)) {
                std::cmp::Ordering::Less if self.committed_epoch == known_epoch => {}
                std::cmp::Ordering::Equal if is_recovered || tries > 0 => return Ok(()),
                _ => return Err(TableError::Superseded(address.location().to_owned())),
            }
            if let Some(key_writer) = &self.key_writer {
                key_writer.confirm().await?;
            }
            let (started, attempt) = (Instant::now(), Attempt::after(self.seen));
            let commit = TableCommit::new(address.for_attempt(table, &attempt)?, self.user.clone());
            // After a restart, the first try also checks that the data files still exist.
            let result = if is_recovered && tries == 0 {
                commit.filter_and_commit(vec![(epoch as i64, messages.to_vec())]).await.map(drop)
            } else {
                commit.commit_with_identifier(messages.to_vec(), epoch as i64).await
            };
            let Err(error) = result else {
                (self.seen, self.committed_epoch) = (self.seen + 1, epoch as i64);
                self.snapshot.set(self.seen.cast_unsigned());
                // The rows are committed, so only warn. A later commit retries the merge.
                if let Err(error) = manifests::merge_if_due(table, self.seen).await {
                    tracing::warn!(%error, "cannot merge the table's manifests");
                }
                return Ok(());
            };
            if let Some(file) = attempt.missing_file().filter(|_| is_recovered) {
                let earliest = earliest(table).await.map_err(address.fault("read"))?;
                let maybe_committed = earliest > self.last_snapshot() + 1;
                return Err(TableError::FilesGone { epoch, file, maybe_committed });
            }
            let took = started.elapsed();
            let winner = match attempt.was_published() {
                true => read(table, self.seen + 1).await.ok().flatten(),
                false => None,
            };
            tries += 1;
            let Some(winner) = winner else {
                // The snapshot that this try built on may have expired under it.
                if earliest(table).await.is_ok_and(|earliest| earliest > self.seen.max(1)) {
                    self.skip_ahead(table).await?;
                    continue;
                }
                return Err(address.fault("commit to")(error));
            };
            // The winner may be our own snapshot, if the response to its request was lost.
            if winner.commit_user() != self.user {
                self.conflicts.add(1);
                discard(table, attempt.manifests()).await;
                let longest = took.min(Duration::from_secs(5)) * LONGEST_BACKOFF.min(2 * tries);
                tokio::time::sleep(longest.mul_f64(fastrand::f64())).await;
            }
        }
    }

    /// Reads the snapshots up to the one that Paimon's `LATEST` hint names, many at once.
    async fn skip_ahead(&mut self, table: &paimon::Table) -> Result<(), TableError> {
        let (address, seen) = (self.address.clone(), self.seen);
        if self.read_to_latest(table).await.map_err(address.fault("read"))? {
            let expired = ExpiredCommit::of_job(&address, &self.user).await?;
            expired.iter().filter(|it| it.snapshot > seen).for_each(|it| self.note_expired(it));
        }
        Ok(())
    }

    /// Returns whether some of the snapshots had expired.
    async fn read_to_latest(&mut self, table: &paimon::Table) -> paimon::Result<bool> {
        // Read the hint directly: the `paimon` crate lists every snapshot whenever it is one
        // behind.
        let latest = match hint(table, "LATEST").await.ok().flatten() {
            Some(id) if read(table, id).await?.is_some() => id,
            _ => span(table).await?.1,
        };
        let (first, ids) = (self.seen + 1, self.seen + 1..latest + 1);
        let own = last_among(table, ids, |user| self.is_own(user)).await?;
        own.iter().for_each(|snapshot| self.note(snapshot));
        self.seen = self.seen.max(latest);
        Ok(own.is_none() && first <= latest && earliest(table).await? > first)
    }

    fn note_expired(&mut self, commit: &ExpiredCommit) {
        if commit.user == self.user && commit.epoch.cast_signed() > self.committed_epoch {
            self.committed_epoch = commit.epoch.cast_signed();
            self.snapshot.set(commit.snapshot.cast_unsigned());
        }
    }

    async fn catch_up(&mut self, table: &paimon::Table) -> paimon::Result<()> {
        while let Some(snapshot) = read(table, self.seen + 1).await? {
            self.seen += 1;
            self.note(&snapshot);
        }
        Ok(())
    }

    /// Whether `user` is this commit user. Also records whether other engines write to the table.
    fn is_own(&self, user: &str) -> bool {
        self.has_rivals.fetch_or(is_rival(user), Relaxed);
        user == self.user
    }

    fn note(&mut self, snapshot: &Snapshot) {
        if self.is_own(snapshot.commit_user()) {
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
        let table =
            self.home()?.table(&self.identifier, table.schema().clone(), Some(attempt.clone()))?;
        // A manifest's sidecar would repeat its header as that was before the seal.
        let options = [("commit.max-retries", "0"), ("manifest.sidecar.enabled", "false")];
        Ok(table.copy_with_options(HashMap::from(options.map(|(key, it)| (key.into(), it.into())))))
    }
}

/// Deletes the manifests of a snapshot that can never be published.
async fn discard(table: &paimon::Table, manifests: Vec<String>) {
    let delete = async |name| {
        let _ = table.file_io().delete_file(&format!("{}/manifest/{name}", table.location())).await;
    };
    futures::future::join_all(manifests.into_iter().map(delete)).await;
}

/// The newest snapshot whose commit user is `wanted`, of those in `ids` that have not expired.
pub(crate) async fn last_among(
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
