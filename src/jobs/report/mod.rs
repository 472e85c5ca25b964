//! One self-contained HTML page about a table or a folder of shards.
//!
//! `survey` reads the dataset into `Findings`: `counts` of its rows, and a sample of
//! its `bodies`. `page` turns those into HTML.

mod bodies;
mod columns;
mod counts;
mod histogram;
mod html;
mod page;
mod survey;

use std::path::Path;
use std::sync::Arc;

use blobflow_fetch::{ColumnTransform, Transform, WorkingMemory};
use blobflow_storage::{Storage, StorageError};
use blobflow_table::Table;

use crate::jobs::error::Error;
pub use crate::jobs::error::Error as ReportError;
use crate::jobs::scan::Dataset;

/// The most bytes of bodies that one report reads.
const SAMPLE_BYTES: u64 = 512 << 20;
/// A larger body is counted, but never read.
const LARGEST_BODY: u64 = 32 << 20;
/// The budget for thumbnails, which is the other commands' default.
const MEMORY: u64 = 256 << 20;

/// What `blobflow report` does. It reads a bounded sample, and is safe while jobs run.
///
/// ```no_run
/// use blobflow::{report::Report, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let page = Report::of_table(Table::new("warehouse", "images")?).caption("alt").html().await?;
/// std::fs::write("report.html", page)?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Report {
    dataset: Dataset,
    settings: ReportSettings,
}

#[derive(Clone)]
struct ReportSettings {
    column: Option<String>,
    caption: Option<String>,
    max_rows: u64,
    max_bodies: usize,
    thumbnails: Option<ColumnTransform>,
    memory: Arc<WorkingMemory>,
}

/// All that the page shows.
struct Findings {
    title: String,
    subtitle: String,
    /// The rows of the whole source. For a folder that was not read whole, it is an estimate.
    total_rows: u64,
    counts: counts::Counts,
    bodies: Vec<bodies::Body>,
}

impl Report {
    /// A report on the latest snapshot of `table`.
    pub fn of_table(table: Table) -> Self {
        Self::new(table)
    }

    /// A report on the output of a download or an export, in a folder or at a URL that `storage` opens.
    pub fn of_download(output: impl AsRef<Path>, storage: &Storage) -> Result<Self, StorageError> {
        Dataset::folder_with_storage(output, storage).map(Self::new)
    }

    /// A report on a table or a folder.
    pub fn new(dataset: impl Into<Dataset>) -> Self {
        let (max_rows, max_bodies, memory) =
            (1_000_000, 2000, WorkingMemory::within(MEMORY).into());
        let (column, caption, thumbnails) = Default::default();
        let settings = ReportSettings { column, caption, max_rows, max_bodies, thumbnails, memory };
        Self { dataset: dataset.into(), settings }
    }

    /// The BLOB column to report on. The default is the first.
    pub fn column(mut self, name: impl Into<String>) -> Self {
        self.settings.column = Some(name.into());
        self
    }

    /// The column to show under each thumbnail. The default is one with a name such as `caption`.
    pub fn caption(mut self, column: impl Into<String>) -> Self {
        self.settings.caption = Some(column.into());
        self
    }

    /// The most rows to count. The default is a million.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.settings.max_rows = rows.max(1);
        self
    }

    /// The most bodies to read, within 512 MiB. The default is 2,000.
    pub fn max_bodies(mut self, bodies: usize) -> Self {
        self.settings.max_bodies = bodies;
        self
    }

    /// Makes thumbnails with `transform`, which must turn an image into a small JPEG and give its
    /// `original_width` and `original_height`. Without one the page has no pictures.
    pub fn thumbnails(mut self, transform: impl Transform) -> Self {
        self.settings.thumbnails = Some(ColumnTransform::new(transform));
        self
    }

    /// Reads the sample, and returns the page.
    pub async fn html(self) -> Result<String, Error> {
        Ok(page::render(survey::survey(&self.dataset, &self.settings).await?))
    }
}
