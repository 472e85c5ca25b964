//! Writes closed segments' Parquet files, and makes all their files durable.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use blobflow_columns::pending::PendingRows;
use blobflow_runtime::TaskError;
use blobflow_storage::Unsealed;
use blobflow_table::{RowWriter, sidecar};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::CommitMessage;

use super::rows;
use crate::sink::base::error::SinkError;
use crate::sink::destination::Destination;
use crate::sink::destination::partition::Partition;
use crate::sink::files::managed_blobs;
use crate::sink::files::sealed::Committable;
use crate::sink::files::segment::{ClosedSegment, FileRules, blob_meta};
use crate::sink::keep::Keeper;
use crate::sink::plan::WritePlan;

/// How many partitions are finished at once over all tasks. Each has a file open.
const AT_ONCE: usize = 16;

/// Files that are durable and wait for the next barrier.
#[derive(Default)]
pub(super) struct Finished {
    pub committable: Committable,
    pub files: Vec<Unsealed>,
    /// In a primary-key table a partition keeps its writer until the barrier, so that its sequence
    /// numbers keep rising.
    pub writers: HashMap<Arc<Partition>, RowWriter>,
}

pub(super) struct Finisher {
    plan: Arc<WritePlan>,
    rules: Arc<FileRules>,
    /// The table as the `paimon` crate's writer sees it.
    table: paimon::Table,
    at_once: usize,
    keeper: Option<Keeper>,
}

impl Finisher {
    pub(super) fn new(
        destination: &Destination,
        plan: &Arc<WritePlan>,
        rules: &Arc<FileRules>,
    ) -> Result<Self, TaskError> {
        let earlier_rows =
            destination.earlier_rows.borrow().upgrade().ok_or(TaskError::Cancelled)?;
        let keeper = Keeper::new(plan, rules, earlier_rows);
        let table = if plan.has_key() {
            managed_blobs::plain_table(&rules.address, &plan.table)?
        } else {
            plan.table.clone()
        };
        let at_once = (AT_ONCE / rules.context.parallelism()).max(1);
        Ok(Self { plan: plan.clone(), rules: rules.clone(), table, at_once, keeper })
    }

    pub(super) async fn finish(
        &self,
        segments: Vec<ClosedSegment>,
        pending: &PendingRows,
        into: &mut Finished,
    ) -> Result<(), TaskError> {
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for segment in segments {
            by_partition.entry(segment.partition.clone()).or_default().push(segment);
        }
        let work = by_partition.into_iter().map(|(partition, segments)| {
            let new_writer = || RowWriter::new(&self.table, &self.rules.prefix);
            let writer = into.writers.remove(&partition);
            async move {
                let mut writer = writer.unwrap_or_else(new_writer);
                let finished = self.finish_partition(&mut writer, segments, pending).await?;
                Ok::<_, TaskError>((partition, writer, finished))
            }
        });
        let work: Vec<_> = work.collect();
        let done: Vec<_> = stream::iter(work).buffer_unordered(self.at_once).try_collect().await?;
        self.rules.context.fail_point("seal.rows_written")?;

        let first_new = into.files.len();
        for (partition, writer, finished) in done {
            into.writers.extend(self.plan.has_key().then_some((partition, writer)));
            into.committable.merge(finished.committable);
            into.files.extend(finished.files);
        }
        let durable = self.rules.outputs.make_durable(&mut into.files[first_new..]).await;
        Ok(durable.map_err(SinkError::from)?)
    }

    /// Says that all the files so far go into one commit.
    pub(super) fn seal(&self) {
        self.keeper.iter().for_each(Keeper::seal);
    }

    async fn finish_partition(
        &self,
        writer: &mut RowWriter,
        segments: Vec<ClosedSegment>,
        pending: &PendingRows,
    ) -> Result<Finished, TaskError> {
        let mut finished = Finished::default();
        let Finished { committable, files, .. } = &mut finished;
        for mut segment in segments {
            let ids: Vec<_> = segment.rows.iter().map(|row| row.ticket.id).collect();
            let working = pending.gather(&ids)?;
            let mut stored = rows::to_store(&self.plan, &working, &segment.rows)?;
            if let Some(keeper) = &self.keeper {
                let kinds = self.plan.row_kinds(&working)?;
                stored =
                    Box::pin(keeper.keep(&mut segment, stored, kinds, &mut committable.upserts))
                        .await?;
            }
            segment.rows.iter().for_each(|row| committable.totals.add(row));
            if self.plan.has_key() {
                let plain = managed_blobs::plain_rows(&self.plan.table, &stored)?;
                stored = rows::with_kinds(&self.plan, &working, plain)?;
            }
            let mut messages =
                writer.write(&stored).await.map_err(self.rules.address.fault("write rows to"))?;
            for message in &messages {
                let folder = self.rules.folder(&segment.partition.path, message.bucket);
                for file in &message.new_files {
                    files.extend(self.rules.claim(file, &folder)?);
                }
            }
            match (self.plan.is_plain(), self.plan.has_key()) {
                (true, _) => {}
                (_, true) => files.extend(self.add_sidecars(&segment, &mut messages).await?),
                (_, false) => self.add_blob_files(&segment, &mut messages)?,
            }
            committable.messages.extend(messages);
            files.extend(segment.files.into_iter().flatten().map(|file| file.name));
        }
        Ok(finished)
    }

    /// Paimon gives row ids by position: each column's BLOB files follow their Parquet file.
    fn add_blob_files(
        &self,
        segment: &ClosedSegment,
        messages: &mut [CommitMessage],
    ) -> Result<(), SinkError> {
        let parquet = match messages {
            [message] if message.new_files.len() == 1 => message.new_files[0].clone(),
            _ => {
                return Err(SinkError::new("the table's options split rows over several files"));
            }
        };
        let columns =
            self.plan.fetched.columns.iter().map(|it| &it.field).chain(self.plan.unfilled_blobs());
        for (column, files) in columns.zip(&segment.files) {
            let describe = |file| blob_meta(file, column.name(), &parquet);
            messages[0].new_files.extend(files.iter().map(describe));
        }
        Ok(())
    }

    async fn add_sidecars(
        &self,
        segment: &ClosedSegment,
        messages: &mut [CommitMessage],
    ) -> Result<Vec<Unsealed>, TaskError> {
        let own = segment.files.iter().flatten().map(|file| file.name.path());
        let bytes =
            sidecar::encode(own.chain(segment.other_packs.iter().map(|it| &**it)).collect());
        let mut sidecars = Vec::new();
        for message in messages {
            let folder = self.rules.folder(&segment.partition.path, message.bucket);
            for file in &mut message.new_files {
                sidecars.push(self.rules.add_sidecar(file, &folder, &bytes).await?);
            }
        }
        Ok(sidecars)
    }
}
