//! Looks at a table and its jobs, or at a folder: what it holds, whether it is intact, and what can go.

mod clean;
pub(crate) mod failing_hosts;
#[cfg(feature = "shards")]
mod folder;
mod jobs;
mod states;
mod status;
mod verify;

use std::path::PathBuf;

use blobflow_table::Table;

pub use self::clean::Leftover;
pub use self::jobs::{JobStatus, Phase};
pub use self::status::{ColumnStatus, Outline, Status, UpkeepStatus};
pub use self::verify::{Problem, Verification};
pub use crate::jobs::error::Error as InspectError;

/// How many parts (Paimon's splits) of a table are read at once.
const AT_ONCE: usize = 8;

/// What `blobflow status`, `verify` and `clean` do. All of it is safe while jobs run.
///
/// ```no_run
/// use blobflow::{inspect::Inspector, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let images = Inspector::new(Table::new("warehouse", "images")?);
/// println!("{} rows", images.status().await?.rows);
/// assert!(images.verify(|_done, _total| {}).await?.problems.is_empty());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Inspector {
    pub(super) table: Table,
    state_dirs: Vec<PathBuf>,
}

impl Inspector {
    /// Looks at `table`, and at the jobs that keep their state in its folder.
    pub fn new(table: Table) -> Self {
        Self { table, state_dirs: Vec::new() }
    }

    /// Also looks at the job whose state is in this folder or at this URL, or at those in its
    /// subfolders.
    pub fn state_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state_dirs.push(folder.into());
        self
    }
}
