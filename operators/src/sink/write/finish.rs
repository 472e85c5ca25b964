//! Writes closed segments' Parquet files, and makes all their files durable.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use blobflow_runtime::TaskError;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::DataFileMeta;
use paimon::{CommitMessage, TableWrite};

use super::lane::ClosedSegment;
use super::output::{Unsealed, sync};
use super::segment::{ClosedFile, FileRules};
use super::{packs, rows};
use crate::batch::ledger::Ledger;
use crate::sink::SinkError;
use crate::sink::plan::Plan;
use crate::sink::routing::partition::Partition;
use crate::table::Table;

/// How many partitions are finished, or files synced, at once over all tasks. Each holds a descriptor.
const AT_ONCE: usize = 16;

/// Files that are durable and wait for the next barrier.
#[derive(Default)]
pub(super) struct Finished {
    pub messages: Vec<CommitMessage>,
    pub files: Vec<Unsealed>,
    pub key_writers: KeyWriters,
}

/// A primary-key writer holds its buckets' sequence numbers. A new one takes them from the last
/// snapshot, so each is kept until its files are sealed.
type KeyWriters = HashMap<Arc<Partition>, TableWrite>;

pub(super) struct Finisher {
    address: Table,
    plan: Arc<Plan>,
    rules: Arc<FileRules>,
    /// The table as the `paimon` crate's writer sees it.
    table: paimon::Table,
    at_once: usize,
}

impl Finisher {
    pub(super) fn new(
        address: &Table,
        plan: &Arc<Plan>,
        rules: &Arc<FileRules>,
    ) -> Result<Self, TaskError> {
        let mut options = HashMap::from([("data-file.prefix".to_owned(), rules.prefix.clone())]);
        let table = if plan.has_key() {
            packs::plain_table(address, plan)?
        } else {
            // A BLOB file must not span two Parquet files, so segments do the rolling.
            let never = i64::MAX.to_string();
            options.extend(
                ["target-file-size", "target-file-row-num"].map(|it| (it.into(), never.clone())),
            );
            plan.table.clone()
        };
        let at_once = (AT_ONCE / rules.context.parallelism()).max(1);
        let (address, plan, rules) = (address.clone(), plan.clone(), rules.clone());
        Ok(Self { address, plan, rules, table: table.copy_with_options(options), at_once })
    }

    pub(super) async fn finish(
        &self,
        segments: Vec<ClosedSegment>,
        ledger: &Ledger,
        into: &mut Finished,
    ) -> Result<(), TaskError> {
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for segment in segments {
            by_partition.entry(segment.partition.clone()).or_default().push(segment);
        }
        let mut work = Vec::new();
        for (partition, segments) in by_partition {
            work.push((into.key_writers.remove(&partition), partition, segments));
        }
        let work = work.into_iter().map(|(writer, partition, segments)| async move {
            let (writer, finished) = self.finish_partition(writer, segments, ledger).await?;
            Ok::<_, TaskError>((partition, writer, finished))
        });
        let work: Vec<_> = work.collect();
        let done: Vec<_> = stream::iter(work).buffer_unordered(self.at_once).try_collect().await?;
        self.rules.context.fail_point("seal.rows_written")?;

        let first_new = into.files.len();
        for (partition, writer, finished) in done {
            into.key_writers.extend(writer.map(|writer| (partition, writer)));
            into.messages.extend(finished.messages);
            into.files.extend(finished.files);
        }
        if self.rules.uploader.is_some() {
            for file in &mut into.files[first_new..] {
                file.uploaded().await.map_err(SinkError::output(file.path()))?;
            }
            return Ok(());
        }
        let paths = into.files[first_new..].iter().map(Unsealed::path);
        let inside_table = |folder: &&Path| folder.starts_with(&self.rules.table_folder);
        let folders =
            paths.clone().flat_map(|path| path.ancestors().skip(1).take_while(inside_table));
        let folders: BTreeSet<_> = folders.collect();
        let (paths, folders) =
            (paths.map(PathBuf::from).collect(), folders.into_iter().map(PathBuf::from).collect());
        self.sync_all(paths).await?;
        self.sync_all(folders).await?;
        Ok(self.rules.early_sync.confirm().await?)
    }

    async fn sync_all(&self, paths: Vec<PathBuf>) -> Result<(), TaskError> {
        let context = &self.rules.context;
        let syncs =
            stream::iter(paths).map(Ok).try_for_each_concurrent(self.at_once, async |path| {
                context.fail_point("output.sync").map_err(SinkError::output(&path))?;
                Ok(context
                    .blocking(move || sync(&path).map_err(SinkError::output(&path)))
                    .await??)
            });
        syncs.await
    }

    async fn finish_partition(
        &self,
        mut key_writer: Option<TableWrite>,
        segments: Vec<ClosedSegment>,
        ledger: &Ledger,
    ) -> Result<(Option<TableWrite>, Finished), TaskError> {
        let mut finished = Finished::default();
        for segment in segments {
            let ids: Vec<_> = segment.rows.iter().map(|row| row.ticket.id).collect();
            let working = ledger.gather(&ids)?;
            let mut stored = rows::to_store(&self.plan, &working, &segment.rows)?;
            if self.plan.has_key() {
                stored = rows::with_kinds(
                    &self.plan,
                    &working,
                    packs::plain_rows(&self.plan, &stored)?,
                )?;
            }
            let written = self.write_rows(key_writer.take(), &stored).await;
            let (writer, mut messages) = written.map_err(self.address.fault("write rows to"))?;
            for message in &messages {
                let folder = self.rules.folder(&segment.partition, message.bucket);
                let paths = message
                    .new_files
                    .iter()
                    .flat_map(|file| file.collect_files(&folder.to_string_lossy()));
                for path in paths {
                    finished.files.push(self.unsealed(path.into())?);
                }
            }
            if self.plan.has_key() {
                key_writer = Some(writer);
                finished.files.extend(self.add_sidecars(&segment, &mut messages).await?);
            } else {
                self.add_blob_files(&segment, &mut messages)?;
            }
            finished.messages.extend(messages);
            finished.files.extend(segment.files.into_iter().flatten().map(|file| file.name));
        }
        Ok((key_writer, finished))
    }

    fn unsealed(&self, path: PathBuf) -> Result<Unsealed, SinkError> {
        Unsealed::new(path.clone(), self.rules.uploader.as_ref()).map_err(SinkError::output(&path))
    }

    async fn write_rows(
        &self,
        writer: Option<TableWrite>,
        rows: &RecordBatch,
    ) -> paimon::Result<(TableWrite, Vec<CommitMessage>)> {
        let mut writer = writer.map_or_else(|| self.table.new_write_builder().new_write(), Ok)?;
        if !self.plan.has_key() {
            writer.with_write_type(
                rows.schema().fields().iter().map(|it| it.name().clone()).collect(),
            )?;
        }
        writer.write_arrow_batch(rows).await?;
        let messages = writer.prepare_commit().await?;
        Ok((writer, messages))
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
                return Err(SinkError::refused(
                    "the table's options split rows over several files",
                ));
            }
        };
        let columns = self.plan.blobs.iter().map(|it| &it.field).chain(self.plan.unfilled_blobs());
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
        let bytes =
            packs::sidecar(segment.files.iter().flatten().map(|it| it.name.path()).collect());
        let mut sidecars = Vec::new();
        for message in messages {
            let folder = self.rules.folder(&segment.partition, message.bucket);
            for file in &mut message.new_files {
                let name = format!("{}{}", file.file_name, packs::SIDECAR_SUFFIX);
                let path = folder.join(&name);
                file.extra_files.push(name);
                let written =
                    self.unsealed(path.clone())?.write(bytes.clone(), &self.rules.context);
                sidecars.push(written.await.map_err(SinkError::output(&path))?);
            }
        }
        Ok(sidecars)
    }
}

pub(super) fn blob_meta(file: &ClosedFile, column: &str, parquet: &DataFileMeta) -> DataFileMeta {
    DataFileMeta {
        file_name: file.name.path().file_name().unwrap_or_default().to_string_lossy().into_owned(),
        file_size: file.size.cast_signed(),
        row_count: file.rows as i64,
        // An append file's key statistics are empty, and the crate offers no other empty ones.
        value_stats: parquet.key_stats.clone(),
        value_stats_cols: Some(Vec::new()),
        write_cols: Some(vec![column.to_owned()]),
        extra_files: Vec::new(),
        embedded_index: None,
        ..parquet.clone()
    }
}
