//! Commits patches, unless another writer has changed the rows that they cover.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use blobflow_operators::sink::{TakedownWatch, follow_takedowns};
use blobflow_runtime::{Recovery, Saved, Sink, TaskContext, TaskError, async_trait};
use blobflow_table::files::{self, attempt_tag, name_of};
use blobflow_table::{
    Change, Committer, MESSAGE_VERSION, Permit, Revocable, SnapshotMark, TableError, Turn,
    widen_patches,
};
use paimon::CommitMessage;

use super::columns::RetryPlan;
use super::keyed;
use super::sealed::Sealed;
use super::writer::RetryWriter;
use crate::jobs::error::Error;

pub(super) struct RetrySink {
    plan: Arc<RetryPlan>,
    attempt: Option<Attempt>,
}

struct Attempt {
    context: TaskContext,
    committer: Committer,
    permit: Permit,
    takedowns: TakedownWatch,
    user: String,
    file_tag: String,
    recovered_epoch: u64,
    /// Up to this snapshot, no other writer has changed existing rows.
    checked: SnapshotMark,
    /// A compaction leaves the values, but not the groups, as they were.
    has_seen_compaction: bool,
    has_committed: bool,
}

impl RetrySink {
    pub(super) fn new(plan: Arc<RetryPlan>) -> Self {
        Self { plan, attempt: None }
    }
}

impl Attempt {
    /// Fails if another writer has replaced this run's last snapshot, on which later patches build.
    async fn check_own(&self) -> Result<(), TaskError> {
        match self.committer.replaced_snapshot().await?.filter(|_| self.has_committed) {
            Some(snapshot) => Err(Error::Conflict(snapshot).into()),
            None => Ok(()),
        }
    }

    async fn check_others(&mut self, plan: &RetryPlan) -> Result<(), TaskError> {
        let latest = plan.scan.latest().await?.id;
        plan.scan.check_history(&self.checked).await?;
        while self.checked.id < latest {
            let snapshot = plan.scan.snapshot(self.checked.id + 1).await?;
            // On an object store, the run that this one fenced may still commit once, as the same
            // user.
            let is_ours = snapshot.commit_user() == self.user
                && snapshot.commit_identifier() > self.recovered_epoch.cast_signed();
            if !is_ours {
                let change = plan.scan.step(&self.checked).await?.1;
                if !is_harmless(plan, change) {
                    return Err(Error::Conflict(snapshot.id()).into());
                }
                self.has_seen_compaction |= matches!(change, Change::Reorganised { .. });
            }
            self.checked = SnapshotMark::from(&snapshot);
        }
        Ok(())
    }

    async fn commit_patches(
        &mut self,
        plan: &RetryPlan,
        epoch: u64,
        mut patches: Vec<CommitMessage>,
    ) -> Result<(), TaskError> {
        let (mut unused, mut turn, mut is_first) = (Vec::new(), None, true);
        let refusal = loop {
            match self.fit(plan, &mut patches).await {
                Ok(replaced) => unused.extend(replaced),
                Err(error) => break Some(error),
            }
            // The first check is the long one. Later ones hold the lock, so as not to be overtaken.
            if std::mem::take(&mut is_first) {
                self.context.fail_point("table.before_commit")?;
                turn = Turn::take(plan.scan.address()).await?;
            }
            let after = (self.checked.id, &self.permit);
            match self.committer.commit_after(&plan.table, epoch, &patches, after).await {
                Ok(true) => break None,
                Ok(false) => {}
                Err(unknown @ (TableError::Storage { .. } | TableError::Catalog { .. })) => {
                    return Err(unknown.into());
                }
                Err(refusal) => break Some(refusal.into()),
            }
        };
        drop(turn);
        if let Some(refusal) = refusal {
            return Err(self.give_up(plan, refusal).await);
        }
        for path in unused {
            // If this fails, nothing refers to the file, and `blobflow clean` removes it later.
            let _ = files::delete(&plan.table, &path).await;
        }
        Ok(())
    }

    /// Makes the patches fit the latest snapshot, and gives the files that they need no more.
    async fn fit(
        &mut self,
        plan: &RetryPlan,
        patches: &mut Vec<CommitMessage>,
    ) -> Result<Vec<String>, TaskError> {
        self.check_others(plan).await?;
        if plan.scan.has_primary_key() {
            return Ok(Vec::new());
        }
        let mut unused = Vec::new();
        if self.has_seen_compaction {
            let rewritten = &plan.scan.schema().fields()[..plan.rewritten];
            let columns = plan.scan.project(rewritten.iter().map(|it| it.name()))?;
            let widened =
                widen_patches(&columns, self.checked.id, &self.file_tag, patches.clone()).await?;
            (*patches, unused) = (widened.messages, widened.unused);
        }
        // This has the commit check that they cover existing files exactly.
        patches.iter_mut().for_each(|it| it.check_from_snapshot = Some(self.checked.id));
        Ok(unused)
    }

    /// Deletes the patches that will never be committed, since they may hold erased bytes.
    async fn give_up(&self, plan: &RetryPlan, cause: TaskError) -> TaskError {
        let written = files::written_by_blobflow(&plan.table).await.unwrap_or_default();
        let Ok(needed) = files::needed(&plan.table).await else { return cause };
        for path in written.keys() {
            if path.contains(&self.file_tag) && !needed.contains(name_of(path)) {
                let _ = files::delete(&plan.table, path).await;
            }
        }
        self.permit.confirm(plan.scan.address()).await.err().map_or(cause, Into::into)
    }
}

/// Whether patches still fit the table after another writer's change.
fn is_harmless(plan: &RetryPlan, change: Change) -> bool {
    match change {
        Change::Nothing => true,
        // With a primary key, an added row may have replaced one that is being retried.
        Change::Added => !plan.scan.has_primary_key(),
        // An upsert points to the packs of its row's good BLOBs, which expire once those have moved.
        Change::Reorganised { moved_blobs } => {
            !(moved_blobs && plan.scan.has_primary_key() && has_several_blobs_a_row(plan))
        }
        Change::Rewritten(_) => false,
    }
}

fn has_several_blobs_a_row(plan: &RetryPlan) -> bool {
    match plan.scan.blob_columns()[..] {
        [only] => plan.scan.schema().field(only).data_type().is_nested(),
        _ => true,
    }
}

#[async_trait]
impl Sink for RetrySink {
    type Writer = RetryWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        let RetryPlan { scan, table, snapshot, .. } = &*self.plan;
        let recovery = &recovery.without_namesakes();
        let mut committer = Committer::recover(scan.address(), Some(table), recovery).await?;
        // Release the last attempt's lock before taking it again.
        self.attempt = None;
        if scan.has_primary_key() {
            committer.claim_keys().await?;
            // A job may have come between the first look and the claim.
            keyed::check_other_jobs(scan.address()).await?;
        }
        let permit = Permit::take(scan.address(), Revocable::Retries).await?;
        let checked = scan.latest().await?;
        // An erasure up to that snapshot is in the record, and a later one is a conflict.
        follow_takedowns(scan.address(), &self.plan.fetched.guards).await?;
        snapshot.store(checked.id, Ordering::Release);
        self.attempt = Some(Attempt {
            context: recovery.context().clone(),
            committer,
            permit,
            takedowns: TakedownWatch::new(recovery),
            user: recovery.commit_user().to_owned(),
            file_tag: attempt_tag(recovery),
            recovered_epoch: recovery.epoch(),
            checked,
            has_seen_compaction: false,
            has_committed: false,
        });
        Ok(())
    }

    async fn writer(&mut self, context: &TaskContext, _: &Saved) -> Result<RetryWriter, TaskError> {
        let attempt = self.attempt.as_ref().ok_or(TaskError::Cancelled)?;
        RetryWriter::new(self.plan.clone(), &attempt.file_tag, attempt.permit.clone(), context)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Sealed>) -> Result<(), TaskError> {
        let (Some(attempt), address) = (&mut self.attempt, self.plan.scan.address()) else {
            return Ok(());
        };
        let mut all = Vec::new();
        for bytes in sealed.iter().flat_map(|Sealed::V1 { messages, .. }| messages) {
            all.push(CommitMessage::deserialize(MESSAGE_VERSION, bytes)?);
        }
        let has_patches = !all.is_empty();
        if epoch <= attempt.recovered_epoch {
            // An earlier run's patches may not fit the table any more. Dropping them costs only
            // their fetches, but that run may be paused and not dead.
            if has_patches {
                address.revoke(Revocable::Retries).await?;
                attempt.permit = Permit::take(address, Revocable::Retries).await?;
            }
            let snapshot =
                Some(attempt.committer.last_snapshot()).filter(|id| has_patches && *id > 0);
            return Ok(attempt.takedowns.follow(address, None, epoch, snapshot).await?);
        }
        attempt.check_own().await?;
        if has_patches {
            attempt.commit_patches(&self.plan, epoch, all).await?;
            attempt.has_committed = true;
            attempt.context.fail_point("table.after_commit")?;
            attempt.check_own().await?;
        } else {
            // Keep up, or the snapshots could expire unchecked. A conflict shows at the next commit.
            let _ = attempt.check_others(&self.plan).await;
        }
        let snapshot = has_patches.then(|| attempt.committer.last_snapshot());
        attempt.takedowns.follow(address, Some(&self.plan.fetched.guards), epoch, snapshot).await?;
        for (name, amount) in sealed.iter().flat_map(|Sealed::V1 { totals, .. }| &totals.0) {
            attempt.context.counter(name).add(*amount);
        }
        Ok(())
    }
}
