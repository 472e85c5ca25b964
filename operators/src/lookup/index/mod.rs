//! An index of a table's rows by key, on local disk, which follows the table's snapshots.

mod layout;
mod store;
mod view;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::SchemaRef;
use arrow_select::filter::filter_record_batch;
use arrow_select::nullif::nullif;
use blobflow_runtime::{BoxError, CancellationToken, Counter};
use blobflow_table::{Change, Chunk, ReadError, Resolver, SnapshotMark, TableScan};
use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::MergeEngine;

use blobflow_columns::sorter::{RUN_BYTES, Sorter};
use layout::Layout;
use store::Store;

pub(crate) use layout::Share;
pub(crate) use view::{Matches, View};

const DEFAULT_MEMORY: usize = 256 << 20;
const MERGING: &str = "the table's way of merging rows";
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// What an index holds, and where.
#[derive(Clone, Debug, Default)]
pub(crate) struct IndexSettings {
    pub keys: Vec<String>,
    pub dir: PathBuf,
    /// Turns descriptors into bytes. Without one, the index holds descriptors.
    pub resolver: Option<Resolver>,
    /// Without one, the index holds every row.
    pub share: Option<Share>,
    /// The size of the store's page cache, if not [`DEFAULT_MEMORY`].
    pub memory: Option<usize>,
    /// Spares a refresh most whole loads. A key's last upsert then wins, whatever its sequence
    /// field says, and descriptors go on pointing to where the BLOBs were before a compaction.
    pub is_approximate: bool,
    pub counters: LoadCounters,
}

/// The counters of an index's loads and refreshes.
#[derive(Clone, Debug, Default)]
pub(crate) struct LoadCounters {
    pub files_planned: Counter,
    pub files_read: Counter,
    pub rows_cached: Counter,
    /// Loads of a whole snapshot, the first included.
    pub builds: Counter,
}

/// The highest sequence number in each bucket of a primary-key table, by the bucket's folder.
type Sequences = HashMap<String, i64>;

/// Finds a table's rows by key. It has no view until the first [`TableIndex::refresh`].
///
/// A refresh reads only the files that new snapshots added. It reads the whole table again when
/// those cannot say what changed.
pub(crate) struct TableIndex {
    scan: TableScan,
    layout: Arc<Layout>,
    settings: IndexSettings,
    view: Option<Arc<View>>,
    mark: SnapshotMark,
    sequences: Sequences,
    next_ordinal: u64,
}

impl TableIndex {
    /// `scan` must include the keys and the table's primary key.
    pub(crate) fn new(scan: TableScan, settings: IndexSettings) -> Result<Self, ReadError> {
        let layout = Arc::new(Layout::new(&scan, &settings.keys, settings.resolver.as_ref())?);
        let (mark, sequences) = Default::default();
        Ok(Self { scan, layout, settings, view: None, mark, sequences, next_ordinal: 0 })
    }

    /// Fails if no index can have these keys.
    pub(crate) fn check(scan: &TableScan, keys: &[String]) -> Result<(), ReadError> {
        Layout::new(scan, keys, None).map(drop)
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.layout.schema
    }

    /// How many data files have been opened so far.
    pub(crate) fn files_read(&self) -> u64 {
        self.settings.counters.files_read.get()
    }

    /// The index as of the last refresh. It can be probed while the next refresh runs.
    pub(crate) fn view(&self) -> Option<Arc<View>> {
        self.view.clone()
    }

    pub(crate) fn disk_bytes(&self) -> Result<u64, ReadError> {
        let bytes = self.view.as_ref().map_or(Ok(0), |view| view.store.disk_bytes());
        bytes.map_err(|cause| self.fault(cause.into()))
    }

    /// Moves to the latest snapshot and returns its id, or `None` if the table has none yet.
    ///
    /// If it fails or is dropped, probes go on seeing the snapshot before.
    pub(crate) async fn refresh(&mut self) -> Result<Option<i64>, ReadError> {
        let caught_up = match self.catch_up().await {
            Err(ReadError::Expired { .. }) => Err("an expired snapshot"),
            Err(ReadError::Replaced(_)) if self.scan.is_same_definition().await? => {
                Err("a rollback or a new table")
            }
            other => other?,
        };
        if let Err(reason) = caught_up {
            let mark = self.scan.latest().await?;
            let (table, snapshot) = (self.scan.address().name(), mark.id);
            tracing::info!(table, snapshot, reason, "loading the whole table into a lookup cache");
            let parts = self.scan.plan_whole(mark.id).await?;
            let memory = self.settings.memory.unwrap_or(DEFAULT_MEMORY);
            let store = Store::create(&self.settings.dir, memory);
            self.load(Arc::new(store.map_err(|cause| self.fault(cause))?), &parts).await?;
            (self.mark, self.sequences) = (mark, Sequences::new());
            note_sequences(&mut self.sequences, &parts);
            self.settings.counters.builds.add(1);
        }
        Ok((self.mark.id > 0).then_some(self.mark.id))
    }

    /// Applies the new snapshots. The inner error says why the whole table must be loaded instead.
    async fn catch_up(&mut self) -> Result<Result<(), &'static str>, ReadError> {
        let Some(view) = self.view.clone() else { return Ok(Err("the first load")) };
        let latest = self.scan.check_history(&self.mark).await?;
        let (mut mark, mut parts, mut raised) = (self.mark.clone(), Vec::new(), Sequences::new());
        let is_approximate = self.settings.is_approximate;
        while mark.id < latest {
            let (next, change) = self.scan.step(&mark).await?;
            mark = next;
            match change {
                Change::Rewritten(reason) => return Ok(Err(reason)),
                Change::Nothing | Change::Reorganised { .. } if is_approximate => continue,
                _ if !self.last_write_wins() && !is_approximate => return Ok(Err(MERGING)),
                Change::Reorganised { moved_blobs: true } if self.settings.resolver.is_none() => {
                    return Ok(Err("a compaction of BLOB files"));
                }
                Change::Nothing | Change::Reorganised { .. } => continue,
                Change::Added => {}
            }
            let added = self.scan.plan_added(mark.id).await?;
            let mut files = added.iter().flat_map(DataSplit::data_files);
            if !self.last_write_wins() && files.any(|file| file.delete_row_count != Some(0)) {
                return Ok(Err(MERGING));
            }
            let is_late = |part: &DataSplit| {
                let bucket = part.bucket_path();
                let highest = raised.get(bucket).or(self.sequences.get(bucket));
                part.data_files().iter().any(|file| Some(&file.min_sequence_number) <= highest)
            };
            if self.scan.has_primary_key() && added.iter().any(is_late) {
                return Ok(Err("a commit whose sequence numbers are not the newest"));
            }
            note_sequences(&mut raised, &added);
            parts.extend(added);
        }
        if !parts.is_empty() {
            self.load(view.store.clone(), &parts).await?;
        }
        self.sequences.extend(raised);
        self.mark = mark;
        Ok(Ok(()))
    }

    /// Whether applying added files in order gives what Paimon's own merge gives.
    fn last_write_wins(&self) -> bool {
        let (table, options) = (self.scan.definition(), self.scan.definition().core_options());
        !self.scan.has_primary_key()
            || matches!(options.merge_engine(), Ok(MergeEngine::Deduplicate))
                && options.sequence_fields().is_empty()
                && !options.deletion_vectors_enabled()
                && !options.ignore_delete()
                && options.bucket() >= -1
                && table.partition_keys().iter().all(|key| table.primary_keys().contains(key))
    }

    /// Puts the rows of `parts` into `store`, which then serves the probes.
    async fn load(&mut self, store: Arc<Store>, parts: &[DataSplit]) -> Result<(), ReadError> {
        let counters = &self.settings.counters;
        let files = |part: &DataSplit| part.data_files().len() as u64;
        counters.files_planned.add(parts.iter().map(files).sum());
        // A B-tree beyond its cache rewrites a page for every key that arrives out of order.
        let mut edits = Sorter::new(self.settings.dir.clone(), RUN_BYTES);
        let (mut ordinal, mut logged) = (self.next_ordinal, Instant::now());
        for part in parts {
            let mut chunks = self.scan.read(part)?;
            while let Some(chunk) = chunks.try_next().await? {
                edits = self.add(edits, chunk, &mut ordinal).await?;
                if logged.elapsed() >= LOG_INTERVAL {
                    logged = Instant::now();
                    let (read, of) = (counters.files_read.get(), counters.files_planned.get());
                    let rows = counters.rows_cached.get();
                    tracing::info!(files = read, of, rows, "loading a lookup cache");
                }
                // Decoding seldom awaits, so yield to let a cancellation take effect.
                tokio::task::yield_now().await;
            }
            counters.files_read.add(files(part));
        }
        let (target, abandoned) = (store.clone(), CancellationToken::new());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let entries = self.on_disk(move || target.apply(edits, &abandoned)).await?;
        let (layout, dir) = (self.layout.clone(), self.settings.dir.clone());
        self.view = Some(Arc::new(View { entries, store, layout, dir }));
        self.next_ordinal = ordinal;
        Ok(())
    }

    async fn add(
        &self,
        mut edits: Sorter,
        (mut rows, kinds): Chunk,
        ordinal: &mut u64,
    ) -> Result<Sorter, ReadError> {
        let mut held = self.layout.held(&rows, kinds.as_ref(), self.settings.share)?;
        let blobs = self.scan.blob_columns();
        let resolver = self.settings.resolver.as_ref();
        if kinds.is_none() {
            rows = filter_record_batch(&rows, &held)?;
            held = vec![true; rows.num_rows()].into();
        } else if resolver.is_some() {
            rows = blank(rows, &blobs, &held)?;
        }
        let mut done = 0;
        while done < rows.num_rows() {
            let mut some = rows.slice(done, rows.num_rows() - done);
            if let Some(resolver) = resolver {
                some = resolver.resolve_some(&some, &blobs).await?;
            }
            let held = held.slice(done, some.num_rows());
            self.layout.edit(&mut edits, some.columns(), &held, *ordinal, kinds.is_some())?;
            self.settings.counters.rows_cached.add(held.true_count() as u64);
            *ordinal += some.num_rows() as u64;
            done += some.num_rows();
            if edits.is_full() {
                edits = self.on_disk(move || Ok(edits.spill().map(|()| edits)?)).await?;
            }
        }
        Ok(edits)
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, ReadError> {
        let done = tokio::task::spawn_blocking(work).await;
        done.unwrap_or_else(|panic| Err(panic.into())).map_err(|cause| self.fault(cause))
    }

    fn fault(&self, cause: BoxError) -> ReadError {
        ReadError::cache(&self.settings.dir, cause)
    }
}

fn note_sequences(sequences: &mut Sequences, parts: &[DataSplit]) {
    for part in parts {
        let highest = sequences.entry(part.bucket_path().to_owned()).or_insert(i64::MIN);
        let numbers = part.data_files().iter().map(|file| file.max_sequence_number);
        *highest = numbers.fold(*highest, i64::max);
    }
}

/// Makes `columns` NULL in the rows that are not `held`, so that their bytes are never read.
fn blank(
    rows: RecordBatch,
    columns: &[usize],
    held: &BooleanArray,
) -> Result<RecordBatch, ReadError> {
    let unwanted = BooleanArray::new(!held.values(), None);
    let (schema, mut arrays, _) = rows.into_parts();
    let mut fields = schema.fields().to_vec();
    for &column in columns {
        arrays[column] = nullif(&arrays[column], &unwanted)?;
        fields[column] = fields[column].as_ref().clone().with_nullable(true).into();
    }
    Ok(RecordBatch::try_new(Arc::new(arrow_schema::Schema::new(fields)), arrays)?)
}
