//! Commits patches as an edit, unless another writer has changed the cells that they fill.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::{RecordBatch, StringArray, UInt64Array};
use arrow_select::take::take_record_batch;
use blobflow_blob::takedown::{Digest, ERASED};
use blobflow_operators::sink::{TakedownWatch, follow_takedowns};
use blobflow_runtime::{
    BoxError, Recovery, Saved, Sink, TaskContext, TaskError, async_trait, lock,
};
use blobflow_table::files::{self, attempt_tag, name_of};
use blobflow_table::{
    Chosen, CommittingJob, Edit, Editor, Permit, ReadError, Revocable, Scope, StoredRows,
    TableError,
};
use paimon::spec::DataFileMeta;

use super::columns::RetryPlan;
use super::groups::text_at;
use super::patches::{NewCell, Patched, with_cells};
use super::sealed::{Handover, Sealed};
use super::writer::RetryWriter;
use crate::jobs::error::Error;

/// Stands for the version of a computed value whose row has got more BLOBs since.
const OUTDATED: &str = "outdated";

pub(super) struct RetrySink {
    plan: Arc<RetryPlan>,
    attempt: Option<Attempt>,
}

struct Attempt {
    context: TaskContext,
    job: CommittingJob,
    takedowns: TakedownWatch,
    handover: Handover,
    file_tag: String,
    recovered_epoch: u64,
}

impl RetrySink {
    pub(super) fn new(plan: Arc<RetryPlan>) -> Self {
        Self { plan, attempt: None }
    }
}

/// A commit's cells by the names of their rows, with what one try at the commit has found.
struct Cells {
    plan: Arc<RetryPlan>,
    by_name: HashMap<Digest, Vec<FoundCell>>,
    /// The version columns of computations that may have seen a part of a row's collection.
    versions: Vec<String>,
}

struct FoundCell {
    cell: NewCell,
    /// Whether a stored row has the cell as it was read, and whether one has it erased.
    is_unchanged: AtomicBool,
    is_erased: AtomicBool,
}

impl Cells {
    fn choose(&self, stored: &StoredRows) -> Result<Chosen, BoxError> {
        let found = stored.names.iter().enumerate();
        let found: Vec<_> =
            found.filter_map(|(row, name)| Some((row, self.by_name.get(name)?))).collect();
        if found.is_empty() {
            return Ok(Chosen::default());
        }
        let names = self
            .plan
            .scan
            .schema()
            .fields()
            .iter()
            .map(|it| stored.rows.schema_ref().index_of(it.name()));
        let rows: RecordBatch = stored.rows.project(&names.collect::<Result<Vec<_>, _>>()?)?;
        let rows = take_record_batch(
            &rows,
            &UInt64Array::from_iter_values(found.iter().map(|it| it.0 as u64)),
        )?;
        let stamps = (0..self.plan.targets.len()).map(|target| self.plan.stamps(target, &rows));
        let (stamps, mut cells) = (stamps.collect::<Result<Vec<_>, _>>()?, Vec::new());
        for (nth, (_, own)) in found.iter().enumerate() {
            for FoundCell { cell, is_unchanged, is_erased } in *own {
                let errors =
                    self.plan.targets[cell.origin.target].error().map(|at| rows.column(at).clone());
                if stamps[cell.origin.target][nth] == cell.origin.stamp {
                    is_unchanged.store(true, Ordering::Relaxed);
                    cells.push((nth, cell));
                } else if text_at(&errors, nth) == Some(ERASED) {
                    is_erased.store(true, Ordering::Relaxed);
                }
            }
        }
        let mut values = with_cells(&self.plan, &rows, &cells)?;
        let mut is_filled = vec![false; found.len()];
        cells.iter().for_each(|(nth, cell)| is_filled[*nth] |= cell.is_filled);
        for old in self.versions.iter().map(|name| stored.rows.column_by_name(name).cloned()) {
            let version = |(row, is_filled): (usize, &bool)| {
                text_at(&old, row).map(|old| if *is_filled { OUTDATED } else { old })
            };
            let new = found.iter().map(|it| it.0).zip(&is_filled).map(version);
            values.push(Arc::new(new.collect::<StringArray>()));
        }
        Ok(Chosen { rows: found.iter().map(|it| it.0).collect(), values })
    }

    /// Whether the new files would put bytes where they no longer belong. A pack's record does no harm
    /// unless it is erased, since no row then points to it.
    fn has_conflict(&self) -> bool {
        self.by_name.values().flatten().any(|found| {
            found.cell.is_filled
                && !found.is_unchanged.load(Ordering::Relaxed)
                && (found.is_erased.load(Ordering::Relaxed) || !self.plan.scan.has_primary_key())
        })
    }

    fn forget_findings(&self) {
        let flags =
            self.by_name.values().flatten().flat_map(|it| [&it.is_unchanged, &it.is_erased]);
        flags.for_each(|flag| flag.store(false, Ordering::Relaxed));
    }
}

impl Attempt {
    /// Gives the snapshot, unless the patches change nothing.
    async fn commit(
        &self,
        plan: &Arc<RetryPlan>,
        patches: Vec<Patched<Vec<DataFileMeta>>>,
    ) -> Result<Option<i64>, TaskError> {
        let keys: Vec<_> = patches.iter().flat_map(|it| it.group.keys.clone()).collect();
        let names = patches.iter().flat_map(|it| &it.cells).map(|cell| cell.origin.name);
        let mut scope = Scope::of(&plan.scan, names, &keys)?;
        scope.buckets = Some(patches.iter().map(|it| it.group.bucket.clone()).collect());
        let (mut by_name, mut blob_layers) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for Patched { files, cells, .. } in patches {
            blob_layers.extend(files);
            for cell in cells {
                let (is_unchanged, is_erased) = Default::default();
                by_name.entry(cell.origin.name).or_default().push(FoundCell {
                    cell,
                    is_unchanged,
                    is_erased,
                });
            }
        }
        let versions = plan.versions_of_computations().await?;
        let cells = Arc::new(Cells { plan: plan.clone(), by_name, versions });
        let reads: Vec<_> =
            plan.scan.schema().fields().iter().map(|it| it.name().clone()).collect();
        let (sets, chooser) = ([&reads[..plan.rewritten], &cells.versions].concat(), cells.clone());
        let mut edit = Edit::set(reads, sets, move |stored| chooser.choose(stored));
        (edit.scope, edit.blob_layers) = (scope, blob_layers);
        let review = || match cells.has_conflict() {
            true => Err(Error::Conflict(plan.snapshot.load(Ordering::Acquire)).into()),
            false => Ok(self.context.fail_point("table.before_commit")?),
        };
        loop {
            match Editor::new(plan.scan.address())
                .try_at_once(&edit, self.job.clone(), &review)
                .await
            {
                Ok(Some(edited)) => return Ok(edited.snapshot),
                Ok(None) => {
                    self.context.counter("commit.conflicts").add(1);
                    cells.forget_findings();
                }
                Err(ReadError::Edit(cause)) if cause.is::<Error>() => {
                    return Err(self.give_up(plan, TaskError::Failed(cause)).await);
                }
                Err(refusal @ ReadError::Table(TableError::Revoked(_))) => {
                    return Err(self.give_up(plan, refusal.into()).await);
                }
                Err(unknown) => return Err(unknown.into()),
            }
        }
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
        self.job.permit.confirm(plan.scan.address()).await.err().map_or(cause, Into::into)
    }
}

#[async_trait]
impl Sink for RetrySink {
    type Writer = RetryWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        let RetryPlan { scan, snapshot, fetched, .. } = &*self.plan;
        let (job, last) = CommittingJob::start(scan.address(), recovery).await?;
        recovery.context().counter("snapshot").gauge().set(last.unwrap_or(0).cast_unsigned());
        recovery.context().counter("commit.conflicts");
        snapshot.store(scan.latest().await?.id, Ordering::Release);
        // An erasure up to that snapshot is in the record, and a later one shows in its rows.
        follow_takedowns(scan.address(), &fetched.guards).await?;
        self.attempt = Some(Attempt {
            context: recovery.context().clone(),
            job,
            takedowns: TakedownWatch::new(recovery),
            handover: Handover::default(),
            file_tag: attempt_tag(recovery),
            recovered_epoch: recovery.epoch(),
        });
        Ok(())
    }

    async fn writer(&mut self, context: &TaskContext, _: &Saved) -> Result<RetryWriter, TaskError> {
        let Attempt { file_tag, job, handover, .. } =
            self.attempt.as_ref().ok_or(TaskError::Cancelled)?;
        RetryWriter::new(self.plan.clone(), file_tag, job.permit.clone(), handover.clone(), context)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Sealed>) -> Result<(), TaskError> {
        let (Some(attempt), address) = (&mut self.attempt, self.plan.scan.address()) else {
            return Ok(());
        };
        let (patched_after, totals) =
            sealed.into_iter().next().map(Sealed::into_parts).unwrap_or_default();
        if epoch <= attempt.recovered_epoch {
            // Dropping an earlier run's patches costs only their fetches, but that run may be paused
            // and not dead.
            if patched_after.is_some() {
                address.revoke(Revocable::Retries).await?;
                attempt.job.permit = Permit::take(address, Revocable::Retries).await?;
            }
            let earliest = patched_after.map(|read| read + 1);
            return Ok(attempt.takedowns.follow(address, None, epoch, earliest).await?);
        }
        let mut snapshot = None;
        if let Some(patches) = patched_after.and_then(|_| lock(&attempt.handover).pop_front()) {
            snapshot = attempt.commit(&self.plan, patches).await?;
        }
        if let Some(id) = snapshot {
            attempt.context.counter("snapshot").gauge().set(id.cast_unsigned());
            attempt.context.fail_point("table.after_commit")?;
        }
        attempt.takedowns.follow(address, Some(&self.plan.fetched.guards), epoch, snapshot).await?;
        totals.0.iter().for_each(|(name, amount)| attempt.context.counter(name).add(*amount));
        Ok(())
    }
}
