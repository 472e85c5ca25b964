//! Commits patches, unless another writer has changed the rows that they cover.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use blobflow_runtime::{Recovery, Saved, Sink, TaskContext, TaskError, async_trait};
use blobflow_table::files::{self, attempt_tag, file_tag};
use blobflow_table::{Change, Committer, KeyWriter, MESSAGE_VERSION, SnapshotMark, widen_patches};
use paimon::CommitMessage;

use super::RetryError;
use super::columns::Plan;
use super::sealed::Sealed;
use super::writer::RetryWriter;
use crate::sink::follow_takedowns;

pub(super) struct RetrySink {
    plan: Arc<Plan>,
    attempt: Option<Attempt>,
}

struct Attempt {
    context: TaskContext,
    committer: Committer,
    /// Set for a primary-key table.
    key_writer: Option<KeyWriter>,
    user: String,
    file_tag: String,
    recovered_epoch: u64,
    /// Up to this snapshot, no other writer has changed existing rows.
    checked: SnapshotMark,
    /// How many compactions have been seen. They leave the values, but not the groups, as they were.
    compactions: u64,
    has_committed: bool,
}

impl RetrySink {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        Self { plan, attempt: None }
    }
}

impl Attempt {
    /// Fails if another writer has replaced this run's last snapshot, on which later patches build.
    async fn check_own(&self) -> Result<(), TaskError> {
        match self.committer.replaced_snapshot().await?.filter(|_| self.has_committed) {
            Some(snapshot) => Err(RetryError::Conflict(snapshot).into()),
            None => Ok(()),
        }
    }

    async fn check_others(&mut self, plan: &Plan) -> Result<(), TaskError> {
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
                    return Err(RetryError::Conflict(snapshot.id()).into());
                }
                self.compactions += u64::from(matches!(change, Change::Reorganised { .. }));
            }
            self.checked = SnapshotMark::from(&snapshot);
        }
        Ok(())
    }

    async fn commit_patches(
        &mut self,
        plan: &Plan,
        epoch: u64,
        mut patches: Vec<CommitMessage>,
    ) -> Result<(), TaskError> {
        let mut unused = Vec::new();
        self.check_others(plan).await?;
        loop {
            let compactions = self.compactions;
            if let Some(key_writer) = &self.key_writer {
                key_writer.confirm().await?;
            } else {
                if compactions > 0 {
                    let rewritten = &plan.scan.schema().fields()[..plan.rewritten];
                    let columns = plan.scan.project(rewritten.iter().map(|it| it.name()))?;
                    let (id, tag) = (self.checked.id, file_tag(&self.user));
                    let widened = widen_patches(&columns, id, &tag, patches).await?;
                    patches = widened.messages;
                    unused.extend(widened.unused);
                }
                // The commit itself checks any snapshot that appears after `checked`.
                patches.iter_mut().for_each(|it| it.check_from_snapshot = Some(self.checked.id));
            }
            self.context.fail_point("table.before_commit")?;
            let Err(error) = self.committer.commit(&plan.table, epoch, patches.clone(), 0).await
            else {
                break;
            };
            // A compaction may have come between the check and the commit.
            if self.check_others(plan).await.is_err() || self.compactions == compactions {
                return Err(error.into());
            }
        }
        for path in unused {
            // If this fails, nothing refers to the file, and `blobflow clean` removes it later.
            let _ = files::delete(&plan.table, &path).await;
        }
        Ok(())
    }
}

/// Whether patches still fit the table after another writer's change.
fn is_harmless(plan: &Plan, change: Change) -> bool {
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

fn has_several_blobs_a_row(plan: &Plan) -> bool {
    match plan.scan.blob_columns()[..] {
        [only] => plan.scan.schema().field(only).data_type().is_nested(),
        _ => true,
    }
}

#[async_trait]
impl Sink for RetrySink {
    type Writer = RetryWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        let Plan { scan, table, snapshot, .. } = &*self.plan;
        let committer = Committer::recover(scan.address(), Some(table), recovery).await?;
        // Release the last attempt's lock before taking it again.
        self.attempt = None;
        let mut key_writer = None;
        if scan.has_primary_key() {
            key_writer = Some(KeyWriter::claim(scan.address(), recovery.commit_user()).await?);
        }
        let checked = scan.latest().await?;
        snapshot.store(checked.id, Ordering::Release);
        self.attempt = Some(Attempt {
            context: recovery.context().clone(),
            committer,
            key_writer,
            user: recovery.commit_user().to_owned(),
            file_tag: attempt_tag(recovery),
            recovered_epoch: recovery.epoch(),
            checked,
            compactions: 0,
            has_committed: false,
        });
        Ok(())
    }

    async fn writer(&mut self, context: &TaskContext, _: &Saved) -> Result<RetryWriter, TaskError> {
        let file_tag = self.attempt.as_ref().map_or("", |attempt| &attempt.file_tag);
        RetryWriter::new(self.plan.clone(), file_tag, context)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Sealed>) -> Result<(), TaskError> {
        // A dead run's patches may no longer fit the table. Dropping them costs only their fetches.
        let attempt = self.attempt.as_mut().filter(|attempt| epoch > attempt.recovered_epoch);
        let Some(attempt) = attempt else { return Ok(()) };
        let mut all = Vec::new();
        for bytes in sealed.iter().flat_map(|Sealed::V1 { messages, .. }| messages) {
            all.push(CommitMessage::deserialize(MESSAGE_VERSION, bytes)?);
        }
        attempt.check_own().await?;
        if all.is_empty() {
            // Keep up, or the snapshots could expire unchecked. A conflict shows at the next commit.
            let _ = attempt.check_others(&self.plan).await;
        } else {
            attempt.commit_patches(&self.plan, epoch, all).await?;
            attempt.has_committed = true;
            attempt.context.fail_point("table.after_commit")?;
            attempt.check_own().await?;
        }
        follow_takedowns(self.plan.scan.address(), &self.plan.fetched.guards).await?;
        for (name, amount) in sealed.iter().flat_map(|Sealed::V1 { totals, .. }| &totals.0) {
            attempt.context.counter(name).add(*amount);
        }
        Ok(())
    }
}
