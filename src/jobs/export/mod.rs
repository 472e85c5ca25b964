//! Reads a dataset's rows as samples, for the shard sink.

mod parts;
mod rows;
mod source;
mod transforming;

use std::sync::{Arc, OnceLock};

use blobflow_fetch::{ColumnTransform, Transform};
use blobflow_lists::RowFilter;
use blobflow_runtime::{Job, Stream};
use blobflow_shards::sample::naming::SampleSettings;
use blobflow_shards::{ExportError, Sample};

pub use self::parts::Parts;
use crate::jobs::error::Error;
use crate::jobs::samples::sample_methods;
use crate::jobs::scan::Dataset;
use crate::jobs::scan::choice::{Choice, Part};
use crate::jobs::scan::view::{Version, View, Wanted};

/// Reads one snapshot of a table, or the shards of a folder, as samples, for `blobflow export`.
///
/// Each row with at least one BLOB gives a sample: its BLOBs, and its other columns as `json`.
/// Erased rows give nothing. If the snapshot expires, it goes on in the latest one, unless the
/// rows are shuffled or distinct, or the snapshot was asked for.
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
    dataset: Dataset,
    version: Wanted,
    /// The version that the first of a split's parts opened.
    first_version: Arc<OnceLock<Version>>,
    columns: Option<Vec<String>>,
    choice: Choice,
    transforms: Vec<(String, ColumnTransform)>,
    samples: SampleSettings,
    limit: Option<u64>,
    keeps_skipped: bool,
    memory: u64,
}

impl Export {
    /// Exports every column of the snapshot that is the latest when the job first starts.
    pub fn new(dataset: impl Into<Dataset>) -> Self {
        Self {
            dataset: dataset.into(),
            version: Wanted::Latest,
            first_version: Arc::default(),
            columns: None,
            choice: Choice { hides_erased: true, ..Choice::default() },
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

    /// Takes keys from this column, whose values must be unique. By default a table's rows are
    /// numbered, and a folder's samples keep their keys.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.samples.key = Some(column.into());
        self
    }

    sample_methods!();

    /// Exports only the rows that match. The others are not listed as skipped.
    pub fn filter(mut self, filter: RowFilter) -> Self {
        self.choice.filter = Some(filter);
        self
    }

    /// Of the rows that have a BLOB, exports only the first with each value in this column. NULL
    /// is no repeat.
    pub fn distinct(mut self, column: impl Into<String>) -> Self {
        self.choice.distinct = Some(column.into());
        self
    }

    /// Writes the samples in the random order that `seed` stands for. Each keeps its key.
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.choice.shuffle = Some(seed);
        self
    }

    /// Exports this snapshot of a table.
    pub fn snapshot(mut self, id: i64) -> Self {
        self.version = Wanted::Snapshot(id);
        self
    }

    /// Exports the snapshot with this tag.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.version = Wanted::Tag(name.into());
        self
    }

    /// Gives each part's name and its export, for a source and a sink of its own. The parts share the
    /// memory and the limit, so call it last.
    pub fn split(self, parts: &Parts) -> Vec<(String, Self)> {
        let (count, first_version) = (parts.ranges().count() as u64, Arc::default());
        let export_of = |(name, range): (&String, std::ops::Range<f64>)| {
            let share = |limit: u64| {
                (limit as f64 * range.end).round() as u64
                    - (limit as f64 * range.start).round() as u64
            };
            let (limit, memory, first_version) =
                (self.limit.map(share), self.memory / count, Arc::clone(&first_version));
            let choice =
                Choice { part: Some(Part { by: parts.by.clone(), range }), ..self.choice.clone() };
            (name.clone(), Self { limit, memory, first_version, choice, ..self.clone() })
        };
        parts.ranges().map(export_of).collect()
    }

    /// Passes each BLOB of `column` through a transform, and leaves out those that it rejects. The
    /// transform's columns are added to the output, in place of any of the same name.
    pub fn transform(mut self, column: impl Into<String>, transform: impl Transform) -> Self {
        self.transforms.push((column.into(), ColumnTransform::new(transform)));
        self
    }

    /// The budget in bytes for transforms, for checking keys and for a shuffle (256 MiB). A BLOB that
    /// needs more than half of it plus 64 MiB to transform is an error.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// The names of the BLOB columns that will be exported.
    pub async fn blob_columns(&self) -> Result<Vec<String>, ExportError> {
        Ok(self.open(None).await?.blobs_among(self.columns.as_deref()))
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
        rows::Shape::new(&self, self.open(None).await?, None)?;
        Ok(job.source(name, source::Samples::new(self)))
    }

    async fn open(&self, saved: Option<&Version>) -> Result<Arc<View>, ExportError> {
        View::open(&self.dataset, &self.version, saved).await.map_err(export_error)
    }
}

fn export_error(error: Error) -> ExportError {
    match error {
        Error::Column(error) => error.into(),
        Error::Filter(_) | Error::Invalid(_) => ExportError::Refused(error.to_string()),
        Error::Read(error) => ExportError::read(error),
        other => ExportError::read(other),
    }
}
