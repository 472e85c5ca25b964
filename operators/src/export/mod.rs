//! Writes samples as WebDataset shards, Parquet files or plain files, and a table's rows as samples.
//!
//! A [`ShardSink`] writes [`Sample`]s in any of these formats, and [`Export`] feeds one from a table.
//! [`TarSink`] and [`FileSink`] end any stream of samples in a local folder.
//!
//! ```
//! use blobflow_operators::export::{Sample, TarSink};
//! use blobflow_operators::source::Iter;
//! use blobflow_runtime::Job;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let (state, shards) = (folder.path().join("state"), folder.path().join("shards"));
//! let job = Job::builder(state).build();
//! job.source("numbers", Iter::new(0..25))
//!     .map(|n| Sample::new(&format!("{n:04}")).with("txt", format!("number {n}")))
//!     .sink("shards", TarSink::new(&shards).shard_samples(10));
//! job.start().await?.wait().await?;
//! assert!(shards.join("shard-000002.tar").exists());
//! # Ok(()) }
//! ```

mod files;
pub(crate) mod index;
pub(crate) mod key;
pub(crate) mod layout;
mod leftovers;
mod metadata;
pub(crate) mod naming;
mod parquet_page;
mod parquet_shard;
mod publish;
mod rows;
pub(crate) mod sample;
mod shards;
mod source;
mod state;
mod tar_draft;
mod transforming;
mod unique;
mod withdrawal;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use blobflow_fetch::{ColumnTransform, Transform};
use blobflow_runtime::{Job, Stream, TaskError};
use blobflow_storage::OutputError;
use blobflow_table::{ReadError, Scan, Table};

use self::naming::SampleSettings;
use crate::ColumnError;
use crate::source::RowFilter;

pub use files::{FileSink, FileWriter};
pub use layout::OutputFormat;
pub use sample::Sample;
pub use shards::{ShardSink, TarSink};
pub use state::Shard;
pub use writer::TarWriter;

/// Reads one snapshot of a table as samples, for `blobflow export`.
///
/// Each row with at least one BLOB gives a sample: its BLOBs, and its other columns as `json`.
/// Erased rows give nothing. If the snapshot expires, it goes on in the latest one.
///
/// ```no_run
/// use blobflow_operators::export::{Export, TarSink};
/// use blobflow_operators::table::Table;
/// use blobflow_runtime::Job;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let job = Job::builder("state").build();
/// let table = Table::new("warehouse", "images")?;
/// let samples = Export::new(table.clone()).caption("alt_text").source("input", &job).await?;
/// samples.sink("sink", TarSink::new("shards").takedowns_of(table));
/// job.start().await?.wait().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    table: Table,
    columns: Option<Vec<String>>,
    filter: Option<RowFilter>,
    transforms: Vec<(String, ColumnTransform)>,
    samples: SampleSettings,
    limit: Option<u64>,
    keeps_skipped: bool,
    memory: u64,
}

impl Export {
    /// Exports every column of the snapshot that is the latest when the job first starts.
    pub fn new(table: Table) -> Self {
        Self {
            table,
            columns: None,
            filter: None,
            transforms: Vec::new(),
            samples: SampleSettings::default(),
            limit: None,
            keeps_skipped: false,
            memory: 256 << 20,
        }
    }

    /// Exports only these columns. If none of them holds BLOBs, every BLOB column is added.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Takes keys from this column, whose values must be unique. By default rows are numbered.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.samples.key = Some(column.into());
        self
    }

    /// Adds this column's text to each sample as `txt`. NULL gives an empty text.
    pub fn caption(mut self, column: impl Into<String>) -> Self {
        self.samples.caption = Some(column.into());
        self
    }

    /// Gives every BLOB this extension. By default it is guessed from the first bytes, else the
    /// URL.
    pub fn extension(mut self, extension: impl Into<String>) -> Self {
        self.samples.extension = Some(extension.into());
        self
    }

    /// Gives this extension to the BLOBs of one column, unless [`Export::extension`] is set.
    pub fn extension_of(mut self, column: impl Into<String>, extension: impl Into<String>) -> Self {
        self.samples.column_extensions.push((column.into(), extension.into()));
        self
    }

    /// Exports only the rows that match. The others are not listed as skipped.
    pub fn filter(mut self, filter: RowFilter) -> Self {
        self.filter = Some(filter);
        self
    }

    /// Passes each BLOB of `column` through a transform, and leaves out those that it rejects. The
    /// transform's columns are added to the output, in place of any of the same name.
    pub fn transform(mut self, column: impl Into<String>, transform: impl Transform) -> Self {
        self.transforms.push((column.into(), ColumnTransform::new(transform)));
        self
    }

    /// The budget in bytes for transforms and for checking keys (256 MiB). A BLOB that needs more
    /// than half of it plus 64 MiB to transform is left out as `too_large`.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// The names of the BLOB columns that will be exported.
    pub async fn blob_columns(&self) -> Result<Vec<String>, ExportError> {
        let scan = Scan::open(&self.table).await?;
        let (_, blobs) = rows::chosen_columns(&scan, self.columns.as_deref())?;
        Ok(blobs.into_iter().map(|at| scan.schema().field(at).name().clone()).collect())
    }

    /// Ends the export after this many samples.
    pub fn limit(mut self, samples: u64) -> Self {
        self.limit = Some(samples);
        self
    }

    /// Skips a row unless each exported BLOB column has a value. By default one is enough.
    pub fn require_every_blob(mut self, required: bool) -> Self {
        self.samples.needs_every_blob = required;
        self
    }

    /// Also emits each skipped row, as a sample with no files. A [`ShardSink`] lists those in
    /// `__skipped__/`.
    pub fn keep_skipped(mut self, keep: bool) -> Self {
        self.keeps_skipped = keep;
        self
    }

    /// Checks the columns, and adds a source called `name` to `job`.
    ///
    /// It keeps the counters `snapshot`, `latest_snapshot`, `rows`, and `skipped` for rows that give
    /// no sample.
    pub async fn source(self, name: &str, job: &Job) -> Result<Stream<Sample>, ExportError> {
        rows::Shape::new(&self, None).await?;
        Ok(job.source(name, source::Samples::new(self)))
    }
}

/// Why an export did not start or cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The table cannot be opened or read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A sample, a setting or the folder's content would make the output wrong.
    #[error("{0}")]
    Refused(String),
    /// A file of the output folder is not as it was written.
    #[error("{path} {problem}; restore it, or use a new folder")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A file cannot be written.
    #[error("cannot write {path}: {cause}; check that disk or bucket, and run the job again")]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl ExportError {
    pub(crate) fn output(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Output { path: path.to_owned(), cause }
    }
}

/// Repeats `step` while its conditional write finds that another process came first.
pub(crate) fn until_settled<T>(
    mut step: impl FnMut() -> Result<T, TaskError>,
) -> Result<T, TaskError> {
    let is_outrun = |error: Option<&ExportError>| matches!(error, Some(ExportError::Output { cause, .. }) if cause.kind() == io::ErrorKind::AlreadyExists);
    for _ in 0..100 {
        match step() {
            Err(TaskError::Failed(error)) if is_outrun(error.downcast_ref()) => {}
            done => return done,
        }
    }
    step()
}

impl From<OutputError> for ExportError {
    fn from(OutputError { path, cause }: OutputError) -> Self {
        Self::Output { path, cause }
    }
}
