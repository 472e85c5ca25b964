//! Reads a dataset's rows, with the bytes of their BLOBs, in a chosen order.
//!
//! Each module uses only those before it:
//!
//! 1. `dataset` names a table or a folder, and `view` opens one version of it.
//! 2. `bodies` reads BLOBs, `stamps` tells them apart, and `lease` keeps a table's snapshot from expiring.
//! 3. `choice` and `schedule` say which rows come when, and `chosen` gives those rows.
//! 4. `plan` and `reader` turn them into batches with bytes, and `source` does so in a job.

pub(crate) mod bodies;
pub(crate) mod choice;
pub(crate) mod chosen;
mod dataset;
mod get;
mod lease;
pub(crate) mod plan;
mod reader;
mod schedule;
mod source;
pub(crate) mod stamps;
pub(crate) mod view;

use std::path::PathBuf;

use blobflow_fetch::{ColumnTransform, Transform};
use blobflow_lists::RowFilter;

use self::choice::Choice;
pub use self::dataset::Dataset;
use self::lease::Holder;
#[doc(hidden)]
pub use self::lease::Pin;
#[doc(hidden)]
pub use self::reader::ScanBatch;
pub use self::reader::ScanReader;
#[doc(hidden)]
pub use self::schedule::Epoch;
use self::view::{View, Wanted};
use crate::jobs::error::Error;

/// What `blobflow scan` does: it reads one snapshot of a table, or the shards that a folder has.
///
/// A BLOB comes as its bytes in a `LargeBinary`, with its CRC checked. Rows that have been erased
/// since the snapshot are left out.
///
/// ```no_run
/// use blobflow::{scan::Scan, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let scan = Scan::new(Table::new("lake", "images")?).select(["caption", "blob"]);
/// let mut rows = scan.filter("score > 0.3".parse()?).shuffle(7).open().await?;
/// while let Some(batch) = rows.next().await? {
///     println!("{} rows", batch.num_rows());
/// }
/// # Ok(()) }
/// ```
///
/// It is also a [`Source`](crate::runtime::Source) of batches, which resumes at the same row of the
/// same snapshot: `job.source("rows", scan)`.
#[must_use]
pub struct Scan {
    pub(crate) settings: ScanSettings,
    running: source::Running,
}

#[derive(Clone, Debug)]
pub(crate) struct ScanSettings {
    pub dataset: Dataset,
    pub version: Wanted,
    pub columns: Option<Vec<String>>,
    pub choice: Choice,
    transforms: Vec<(String, ColumnTransform)>,
    pub gives_sizes: bool,
    pub memory: u64,
    spill_dir: PathBuf,
    holder: Holder,
}

impl ScanSettings {
    /// The names of the columns that its transforms fill beside a table's BLOBs.
    pub(crate) fn transform_columns(&self, table: &blobflow_table::TableScan) -> Vec<String> {
        let fields = self.transforms.iter().filter_map(|(name, transform)| {
            Some(transform.fields(blobflow_columns::column::find(table.schema(), name).ok()?.1))
        });
        fields.flatten().map(|field| field.name().clone()).collect()
    }
}

impl Scan {
    /// Reads every row and column of a [`Table`](crate::table::Table) or another [`Dataset`].
    pub fn new(dataset: impl Into<Dataset>) -> Self {
        let settings = ScanSettings {
            dataset: dataset.into(),
            version: Wanted::Latest,
            columns: None,
            choice: Choice::default(),
            transforms: Vec::new(),
            gives_sizes: false,
            memory: 512 << 20,
            spill_dir: std::env::temp_dir(),
            holder: Holder::Scan,
        };
        Self { settings, running: source::Running::default() }
    }

    /// Gives only these columns. An append table also has `_ROW_ID`, and a folder `__key__` and
    /// `__shard__`.
    pub fn select(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Gives only the rows that match. The `length()` of a BLOB is its size, and reads no bytes.
    pub fn filter(mut self, filter: RowFilter) -> Self {
        self.settings.choice.filter = Some(filter);
        self
    }

    /// Ends after this many rows, over all [shards](Self::shard).
    pub fn limit(mut self, rows: u64) -> Self {
        self.settings.choice.limit = Some(rows);
        self
    }

    /// Gives the rows in one permutation, which is the same on every machine for a seed and a
    /// snapshot. It first lists all of them, without their BLOBs.
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.settings.choice.shuffle = Some(seed);
        self
    }

    /// Keeps runs of this many neighbours together in a shuffle, so that a bucket gets one request
    /// for each run.
    pub fn shuffle_block(mut self, rows: u64) -> Self {
        self.settings.choice.block = rows;
        self
    }

    /// Gives share `index` (from 0) of `count` even shares of the rows.
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.settings.choice.shard = Some((index as u64, count as u64));
        self
    }

    /// Reads this snapshot of a table. The default is the latest.
    pub fn snapshot(mut self, id: i64) -> Self {
        self.settings.version = Wanted::Snapshot(id);
        self
    }

    /// Reads the snapshot with this tag.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.settings.version = Wanted::Tag(name.into());
        self
    }

    /// Passes each BLOB of `column` through a transform, on all cores. One that it rejects is NULL,
    /// with its reason in `NAME_error`. The transform's columns replace any of the same name.
    pub fn transform(mut self, column: impl Into<String>, transform: impl Transform) -> Self {
        self.settings.transforms.push((column.into(), ColumnTransform::new(transform)));
        self
    }

    /// Gives each BLOB's size as an `Int64`, in place of its bytes.
    pub fn blob_sizes(mut self, gives_sizes: bool) -> Self {
        self.settings.gives_sizes = gives_sizes;
        self
    }

    /// The budget in bytes (512 MiB). A row whose BLOBs take over a quarter of it is an error.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.settings.memory = bytes;
        self
    }

    /// Where the list of rows goes if it outgrows half the memory. The default is the temp
    /// directory, and in a job the task's spill directory.
    pub fn spill_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.spill_dir = folder.into();
        self
    }

    /// The names of the selected BLOB columns, or of all if none is selected.
    pub async fn blob_columns(&self) -> Result<Vec<String>, Error> {
        let view = View::open(&self.settings.dataset, &self.settings.version, None).await?;
        Ok(view.blobs_among(self.settings.columns.as_deref()))
    }

    /// The names of the columns that have a transform.
    #[doc(hidden)]
    pub fn transformed_columns(&self) -> Vec<String> {
        self.settings.transforms.iter().map(|it| it.0.clone()).collect()
    }

    /// Checks the settings, and starts to read.
    pub async fn open(self) -> Result<ScanReader, Error> {
        ScanReader::start(&self.settings).await
    }

    /// Gives one rank's batches of an epoch, without the rows that lack a BLOB. If the selection has
    /// no BLOB column, all are added.
    #[doc(hidden)]
    pub fn epoch(mut self, epoch: Epoch) -> Self {
        self.settings.choice.epoch = Some(epoch);
        self
    }
}
