//! Reads a table's rows as samples, for the shard sink.

mod rows;
mod source;
mod transforming;

use blobflow_fetch::{ColumnTransform, Transform};
use blobflow_lists::RowFilter;
use blobflow_runtime::{Job, Stream};
use blobflow_shards::sample::naming::SampleSettings;
use blobflow_shards::{ExportError, Sample};
use blobflow_table::{Scan, Table};

use crate::jobs::samples::sample_methods;

/// Reads one snapshot of a table as samples, for `blobflow export`.
///
/// Each row with at least one BLOB gives a sample: its BLOBs, and its other columns as `json`.
/// Erased rows give nothing. If the snapshot expires, it goes on in the latest one.
///
/// A MAP's element whose key is empty or over 48 bytes is named `~POSITION`. Capitals in column names
/// and MAP keys are percent-encoded, because WebDataset ignores the case of extensions.
///
/// ```no_run
/// use blobflow::export::{Export, TarSink};
/// use blobflow::table::Table;
/// use blobflow::runtime::Job;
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

    sample_methods!();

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
        let scan = Scan::open(&self.table).await.map_err(ExportError::read)?;
        let (_, blobs) = rows::chosen_columns(&scan, self.columns.as_deref())?;
        Ok(blobs.into_iter().map(|at| scan.schema().field(at).name().clone()).collect())
    }

    /// Ends the export after this many samples.
    pub fn limit(mut self, samples: u64) -> Self {
        self.limit = Some(samples);
        self
    }

    /// Also emits each skipped row, as a sample with no files. A
    /// [`ShardSink`](crate::export::ShardSink) lists those in `__skipped__/`.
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
