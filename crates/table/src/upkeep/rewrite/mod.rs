//! Replaces data files with new ones, beside running jobs. Compaction, erasure and edits build on it.
//!
//! A [`Rewriter`] writes new files into a [`Replacement`], and commits that unless another writer
//! has changed the files that it was made from. Old files stay until their snapshots expire.

mod blob_files;
mod blobs;
mod commit;
mod keyed;
mod lease;
mod new_files;
mod rows;
mod vectors;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use blobflow_runtime::BoxError;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;
use roaring::RoaringBitmap;

use self::lease::Lease;
use self::new_files::NewFiles;
use crate::base::{options, parts};
use crate::metadata::live_files::{LiveFiles, READ_TRIES};
use crate::{CommittingJob, Permit, ReadError, Revocable, Table, TableScan};

pub(super) use blob_files::{Slot, Slots};
pub(super) use blobs::{BlobRun, among};
pub(super) use keyed::{KeyMerge, packs_of};

/// How many files or ranges are read at once.
const READS_AT_ONCE: usize = 8;

/// Writes and commits replacements for one table.
pub struct Rewriter {
    scan: TableScan,
    lease: Lease,
    permit: Permit,
    live: LiveFiles,
    bytes_read: Arc<AtomicU64>,
    /// If it commits for a job, its replacements go in together or not at all.
    pub(super) job: Option<CommittingJob>,
    /// The ids of its snapshots, and whether one of them followed another engine's.
    pub(super) published: Vec<i64>,
    has_rivals: bool,
}

/// New files, and the ones that they replace. Dropping it uncommitted deletes the new files.
pub struct Replacement {
    /// What it is made from: neighbours in one bucket, and at least one.
    parts: Vec<DataSplit>,
    pub(super) removed: Vec<DataFileMeta>,
    pub(super) added: Vec<DataFileMeta>,
    /// The positions of the rows that it deletes from its one part of an append table.
    pub(super) deleted: RoaringBitmap,
    /// The sizes of its new packs, which no manifest lists.
    packs: Vec<u64>,
    files: NewFiles,
}

impl Rewriter {
    /// Opens the table with its latest schema. Fails if blobflow cannot rewrite it safely.
    pub async fn open(table: &Table) -> Result<Self, ReadError> {
        let scan = TableScan::open(table).await?;
        check_rewritable(&scan)?;
        table.check_exclusive().await?;
        let lease = Lease::take(table).await?;
        let permit = Permit::take(table, Revocable::Rewrites).await?;
        let (live, bytes_read, job, published, has_rivals) = Default::default();
        Ok(Self { scan, lease, permit, live, bytes_read, job, published, has_rivals })
    }

    /// All columns of the table.
    pub fn scan(&self) -> &TableScan {
        &self.scan
    }

    /// Has later snapshots record the schema of `scan`.
    pub(super) fn adopt_schema(&mut self, scan: TableScan) {
        self.scan = scan;
    }

    /// The files of the latest snapshot. An append table has a part for each range of row ids, and
    /// a primary-key table one for each bucket.
    pub async fn plan(&self) -> Result<Vec<DataSplit>, ReadError> {
        let parts = plan_latest(&self.scan).await?;
        match self.scan.has_primary_key() {
            true => parts::whole_buckets(&parts).map_err(self.scan.fault()),
            false => Ok(parts),
        }
    }

    /// Begins a replacement for files of `part`.
    pub fn start(&self, part: &DataSplit) -> Result<Replacement, ReadError> {
        // A rewrite would drop the columns that were added since the table was opened.
        if part.data_files().iter().any(|file| file.schema_id > self.scan.definition().id()) {
            return Err(self.failed("its schema has just changed".into()));
        }
        Ok(self.start_over(vec![part.clone()]))
    }

    pub(super) fn start_over(&self, parts: Vec<DataSplit>) -> Replacement {
        let files = NewFiles::new(self.scan.table(), parts[0].bucket_path());
        let (removed, added, deleted, packs) = Default::default();
        Replacement { parts, removed, added, deleted, packs, files }
    }

    /// Ends the rewriting, so that [`Table::is_being_rewritten`] no longer counts it.
    pub async fn close(self) {
        self.lease.release().await;
    }

    /// A running total of the bytes that have been read, for showing progress.
    pub(super) fn bytes_read(&self) -> Arc<AtomicU64> {
        self.bytes_read.clone()
    }

    fn note_read(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }

    pub(super) fn failed(&self, error: BoxError) -> ReadError {
        self.scan.explain("rewrite", error)
    }
}

impl Replacement {
    /// The size of each file that it removes.
    pub(super) fn removed_sizes(&self) -> Vec<u64> {
        self.removed.iter().map(size_of).collect()
    }

    /// The size of each file that it adds, packs included.
    pub(super) fn added_sizes(&self) -> Vec<u64> {
        self.added.iter().map(size_of).chain(self.packs.iter().copied()).collect()
    }
}

pub(super) fn size_of(file: &DataFileMeta) -> u64 {
    file.file_size.cast_unsigned()
}

/// Gives `file` a range of sequence numbers that covers those of its `sources`.
fn with_sequences_of<'a>(
    file: DataFileMeta,
    sources: impl IntoIterator<Item = &'a DataFileMeta>,
) -> DataFileMeta {
    let ranges = sources.into_iter().map(|it| (it.min_sequence_number, it.max_sequence_number));
    match ranges.reduce(|all, next| (all.0.min(next.0), all.1.max(next.1))) {
        Some((min_sequence_number, max_sequence_number)) => {
            DataFileMeta { min_sequence_number, max_sequence_number, ..file }
        }
        None => file,
    }
}

pub(super) fn check_rewritable(scan: &TableScan) -> Result<(), ReadError> {
    options::check_writable(scan.definition()).map_err(ReadError::Invalid)?;
    let options = scan.definition().core_options();
    let option = if options.deletion_vectors_enabled() && !options.data_evolution_enabled() {
        "deletion-vectors.enabled and without data-evolution.enabled"
    } else if options.row_tracking_enabled() && !options.data_evolution_enabled() {
        "row-tracking.enabled and without data-evolution.enabled"
    } else {
        return Ok(());
    };
    Err(refusal(option))
}

pub(super) fn refusal(option: &str) -> ReadError {
    ReadError::Invalid(format!(
        "blobflow cannot rewrite the files of a table with {option}; use Paimon's Flink or Spark \
         procedures for it"
    ))
}

/// The parts of the latest snapshot, even if snapshots expire meanwhile.
pub(super) async fn plan_latest(scan: &TableScan) -> Result<Vec<DataSplit>, ReadError> {
    let mut tries = 1;
    loop {
        match async { scan.plan_whole(scan.latest().await?.id).await }.await {
            Err(_) if tries < READ_TRIES => tries += 1,
            planned => return planned,
        }
    }
}
