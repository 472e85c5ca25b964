//! Writes samples as WebDataset tar shards or as plain files, and a table's rows as samples.
//!
//! [`TarSink`] and [`FileSink`] end any stream of [`Sample`]s. [`Export`] feeds one from a table.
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
mod rows;
mod sample;
mod shards;
mod source;

use std::io;
use std::path::{Path, PathBuf};

use blobflow_runtime::{Job, Stream};
use blobflow_table::{ReadError, Table};

use crate::ColumnError;

pub use files::{FileSink, FileWriter};
pub use sample::Sample;
pub use shards::{Shard, TarSink, TarWriter};

/// The name prefix of a draft: a file that is not yet whole.
const DRAFT: &str = ".blobflow-draft-";

/// Reads one snapshot of a table as samples, for `blobflow export`.
///
/// Each row with at least one BLOB gives a sample: its BLOBs, and its other columns as `json`.
///
/// ```no_run
/// use blobflow_operators::export::{Export, TarSink};
/// use blobflow_operators::table::Table;
/// use blobflow_runtime::Job;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let job = Job::builder("state").build();
/// let export = Export::new(Table::new("warehouse", "images")?).caption("alt_text");
/// export.source("input", &job).await?.sink("sink", TarSink::new("shards"));
/// job.start().await?.wait().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    table: Table,
    columns: Option<Vec<String>>,
    key: Option<String>,
    caption: Option<String>,
    extension: Option<String>,
}

impl Export {
    /// Exports every column of the snapshot that is the latest when the job first starts.
    pub fn new(table: Table) -> Self {
        Self { table, columns: None, key: None, caption: None, extension: None }
    }

    /// Exports only these columns. If none of them holds BLOBs, every BLOB column is added.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Takes keys from this column, whose values must be unique. By default rows are numbered.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.key = Some(column.into());
        self
    }

    /// Adds this column's text to each sample as `txt`. NULL gives an empty text.
    pub fn caption(mut self, column: impl Into<String>) -> Self {
        self.caption = Some(column.into());
        self
    }

    /// Gives every BLOB this extension. By default it is guessed from the first bytes, else the
    /// URL.
    pub fn extension(mut self, extension: impl Into<String>) -> Self {
        self.extension = Some(extension.into());
        self
    }

    /// Checks the columns, and adds a source called `name` to `job`.
    ///
    /// It keeps the counters `snapshot`, `rows`, and `skipped` for rows with no BLOB.
    pub async fn source(self, name: &str, job: &Job) -> Result<Stream<Sample>, ExportError> {
        let shape = rows::Shape::new(&self).await?;
        Ok(job.source(name, source::Samples::new(shape)))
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
    /// A file cannot be written.
    #[error("cannot write {path}: {cause}; check that disk, and run the job again")]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl ExportError {
    fn output(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Output { path: path.to_owned(), cause }
    }
}

fn new_draft() -> String {
    format!("{DRAFT}{}", uuid::Uuid::new_v4().simple())
}

/// Makes the folder, and removes the drafts of dead runs from it. It blocks.
fn prepare(folder: &Path, is_needed: impl Fn(&str) -> bool) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for entry in std::fs::read_dir(folder)? {
        let name = entry?.file_name();
        if name.to_str().is_some_and(|name| name.starts_with(DRAFT) && !is_needed(name)) {
            std::fs::remove_file(folder.join(name))?;
        }
    }
    Ok(())
}
