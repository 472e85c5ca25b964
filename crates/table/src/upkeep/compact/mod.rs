//! Merges a table's small files. This file runs the tasks that the others plan.

mod buckets;
mod deleted;
mod groups;
mod tiers;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use blobflow_runtime::BoxError;
use futures::future::BoxFuture;
use paimon::DataSplit;
use paimon::spec::{CommitKind, DataFileMeta};
use roaring::RoaringTreemap;
use serde::Serialize;

use super::OnProgress;
use super::rewrite::{self, BlobRun, KeyMerge, size_of};
use crate::base::parts::plain_files;
use crate::metadata::snapshots::{despite_expiry, latest_id};
use crate::read::key_merge;
use crate::{ReadError, Replacement, Rewriter, Table, TableScan};

/// Finished work is committed this often, so that a kill wastes little.
const COMMIT_EVERY: Duration = Duration::from_secs(10);
const PROGRESS_EVERY: Duration = Duration::from_millis(100);
/// How often the table is planned, if other writers keep changing the files that are being merged.
const PASSES: usize = 3;

/// What `blobflow compact` does: merges a table's small files, and changes no value or row id.
///
/// It is safe beside running jobs, and dropping its future is as safe as a kill. The old files stay
/// until their snapshots expire.
///
/// ```no_run
/// use blobflow_table::{Compact, Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let compact = Compact::new(Table::new("warehouse", "images")?).blobs(true);
/// let done = compact.run(|_done, _total| {}).await?;
/// println!("{} files became {}", done.files_merged, done.files_written);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Compact {
    table: Table,
    policy: MergePolicy,
    dry_run: bool,
}

#[derive(Clone, Copy, Debug)]
struct MergePolicy {
    blobs: bool,
    /// Merges only files of similar size. See [`tiers`].
    tiered: bool,
}

/// What a [`Compact`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Compaction {
    /// The files that were replaced. A dry run counts those that would be read.
    pub files_merged: u64,
    /// Their size.
    pub bytes_merged: u64,
    /// The files that took their place. A dry run writes none.
    pub files_written: u64,
    /// Their size.
    pub bytes_written: u64,
    /// Files that were left as they are, because other writers kept changing their rows.
    pub files_busy: u64,
    /// The table's latest snapshot afterwards, if it has one.
    pub snapshot: Option<i64>,
}

/// The work for one [`Replacement`].
#[derive(Default)]
struct MergeTask {
    parts: Vec<DataSplit>,
    merges_rows: bool,
    blob_runs: Vec<BlobRun>,
    /// The ids of its deleted rows, and the `.blob` files that are rewritten only to lose their bytes.
    deleted: RoaringTreemap,
    thinned: Vec<DataFileMeta>,
    key_merge: Option<KeyMerge>,
    /// The sizes of the packs that `key_merge` vacates.
    packs: Vec<u64>,
}

impl MergeTask {
    /// The size of each file that it reads.
    fn inputs(&self) -> Vec<u64> {
        let plain = self.parts.iter().filter(|_| self.merges_rows).flat_map(plain_files);
        let blobs = self.blob_runs.iter().flat_map(|run| &run.files).chain(&self.thinned);
        let keyed = self.key_merge.iter().flat_map(|merge| &merge.files);
        plain.chain(blobs).chain(keyed).map(size_of).chain(self.packs.iter().copied()).collect()
    }

    async fn write(&self, rewriter: &Rewriter, into: &mut Replacement) -> Result<(), BoxError> {
        if self.merges_rows {
            rewriter.rewrite_rows(into, Ok).await?;
        }
        for run in &self.blob_runs {
            rewriter
                .merge_blobs(into, run, large_blob_file(rewriter.scan()), &self.deleted)
                .await?;
        }
        for file in &self.thinned {
            rewriter.null_blobs(into, file, &self.deleted).await?;
        }
        if let Some(merge) = &self.key_merge {
            rewriter.merge_keyed(into, merge, &mut |rows| Ok((rows, Vec::new()))).await?;
        }
        Ok(())
    }
}

/// A `.blob` file or pack of this size is not worth copying.
fn large_blob_file(scan: &TableScan) -> i64 {
    scan.definition().core_options().blob_target_file_size() / 2
}

impl Compact {
    /// Merges the small Parquet files of `table`, and folds changed columns into them.
    pub fn new(table: Table) -> Self {
        Self { table, policy: MergePolicy { blobs: false, tiered: false }, dry_run: false }
    }

    /// Also merges the small files that hold BLOBs, and folds a retry's BLOBs into them. Where a tenth
    /// of a file belongs to deleted rows, it drops that. Descriptors that were read earlier stop working
    /// once the old files have expired.
    pub fn blobs(mut self, yes: bool) -> Self {
        self.policy.blobs = yes;
        self
    }

    /// Merges only files of similar size. That leaves a few more files, but a byte is rewritten only
    /// a few times however often this runs.
    pub fn tiered(mut self, yes: bool) -> Self {
        self.policy.tiered = yes;
        self
    }

    /// Only counts the files that would be merged.
    pub fn dry_run(mut self, yes: bool) -> Self {
        self.dry_run = yes;
        self
    }

    /// Compacts the table. `progress` gets the bytes done and their total.
    pub async fn run(
        &self,
        progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<Compaction, ReadError> {
        self.compact(&progress).await
    }

    fn compact<'a>(
        &'a self,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<Compaction, ReadError>> {
        Box::pin(async move {
            if self.dry_run {
                return self.count().await;
            }
            let mut done = Compaction::default();
            for _ in 0..PASSES {
                let mut rewriter = Rewriter::open(&self.table).await?;
                let passed = self.pass(&mut rewriter, &mut done, progress).await;
                rewriter.close().await;
                passed?;
                if done.files_busy == 0 {
                    break;
                }
            }
            Ok(done)
        })
    }

    async fn count(&self) -> Result<Compaction, ReadError> {
        let scan = TableScan::open(&self.table).await?;
        let snapshot = scan.latest().await?.id;
        let sizes: Vec<_> = self.tasks(&scan).await?.iter().flat_map(MergeTask::inputs).collect();
        let mut counted =
            Compaction { snapshot: Some(snapshot).filter(|id| *id > 0), ..Compaction::default() };
        counted.add(&sizes, &[]);
        Ok(counted)
    }

    async fn tasks(&self, scan: &TableScan) -> Result<Vec<MergeTask>, ReadError> {
        let plan = || async { plan(scan, &rewrite::plan_latest(scan).await?, self.policy).await };
        despite_expiry(scan.table(), plan).await
    }

    async fn pass(
        &self,
        rewriter: &mut Rewriter,
        done: &mut Compaction,
        progress: OnProgress<'_>,
    ) -> Result<(), ReadError> {
        let tasks = self.tasks(rewriter.scan()).await?;
        let (total, read) = (tasks.iter().flat_map(MergeTask::inputs).sum(), rewriter.bytes_read());
        let mut work = std::pin::pin!(run_tasks(rewriter, &tasks, done));
        loop {
            progress(read.load(Relaxed).min(total), total);
            if let Ok(ended) = tokio::time::timeout(PROGRESS_EVERY, &mut work).await {
                return ended.map(|()| progress(total, total));
            }
        }
    }
}

async fn run_tasks(
    rewriter: &mut Rewriter,
    tasks: &[MergeTask],
    done: &mut Compaction,
) -> Result<(), ReadError> {
    let (mut ready, mut last_commit) = (Vec::new(), Instant::now());
    done.files_busy = 0;
    for task in tasks {
        let mut replacement = rewriter.start_over(task.parts.clone());
        match task.write(rewriter, &mut replacement).await {
            Ok(()) => ready.push((task, replacement)),
            // Another compaction replaced the files, and they have expired since.
            Err(_) if rewriter.is_outdated(&replacement).await => {
                done.files_busy += task.inputs().len() as u64;
            }
            Err(error) => return Err(rewriter.failed(error)),
        }
        if last_commit.elapsed() >= COMMIT_EVERY {
            commit(rewriter, std::mem::take(&mut ready), done).await?;
            last_commit = Instant::now();
        }
    }
    commit(rewriter, ready, done).await?;
    rewriter.merge_manifests().await?;
    let latest = latest_id(rewriter.scan().table()).await.map_err(rewriter.scan().fault())?;
    done.snapshot = Some(latest).filter(|id| *id > 0);
    Ok(())
}

async fn commit(
    rewriter: &mut Rewriter,
    ready: Vec<(&MergeTask, Replacement)>,
    done: &mut Compaction,
) -> Result<(), ReadError> {
    let (mut sizes, mut replacements) = (Vec::new(), Vec::new());
    for (task, replacement) in ready {
        let merged = [replacement.removed_sizes(), task.packs.clone()].concat();
        sizes.push((merged, replacement.added_sizes()));
        replacements.push(replacement);
    }
    let went_in = rewriter.commit(replacements, CommitKind::COMPACT).await?;
    for ((merged, written), went_in) in sizes.iter().zip(went_in) {
        match went_in {
            true => done.add(merged, written),
            false => done.files_busy += merged.len() as u64,
        }
    }
    Ok(())
}

impl Compaction {
    fn add(&mut self, merged: &[u64], written: &[u64]) {
        self.files_merged += merged.len() as u64;
        self.bytes_merged += merged.iter().sum::<u64>();
        self.files_written += written.len() as u64;
        self.bytes_written += written.iter().sum::<u64>();
    }
}

/// Fails with `Invalid` if the table cannot be compacted.
fn plan<'a>(
    scan: &'a TableScan,
    parts: &'a [DataSplit],
    policy: MergePolicy,
) -> BoxFuture<'a, Result<Vec<MergeTask>, ReadError>> {
    Box::pin(async move {
        rewrite::check_rewritable(scan)?;
        let planned = if scan.has_primary_key() {
            let options = scan.definition().core_options();
            let producer = options.changelog_producer().to_ascii_lowercase();
            if !key_merge::newest_wins(scan) {
                return Err(rewrite::refusal("a merge-engine other than deduplicate"));
            }
            // Under these, it is the compaction that writes the changelog.
            if matches!(&*producer, "lookup" | "full-compaction") {
                return Err(rewrite::refusal(&format!("changelog-producer={producer}")));
            }
            buckets::plan(scan, parts, policy).await
        } else {
            groups::plan(scan, parts, policy).await
        };
        planned.map_err(|error| scan.explain("plan a compaction of", error))
    })
}

/// How many files of a snapshot's `parts` a compaction would merge, or 0 if it would refuse the
/// table. Packs are not counted, because that would take a request for each.
pub async fn mergeable_files(scan: &TableScan, parts: &[DataSplit]) -> Result<u64, ReadError> {
    match plan(scan, parts, MergePolicy { blobs: !scan.has_primary_key(), tiered: true }).await {
        Ok(tasks) => Ok(tasks.iter().map(|task| task.inputs().len() as u64).sum()),
        Err(ReadError::Invalid(_)) => Ok(0),
        Err(error) => Err(error),
    }
}
