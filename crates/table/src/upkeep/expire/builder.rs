//! An expiry as users set it up.

use std::time::Duration;

use super::{Expiry, SnapshotRetention};
use crate::{Table, TableError};

/// What `blobflow expire` does. It is safe while jobs run, and its future may be dropped at any
/// moment: the next run finishes the work.
///
/// Tags and branches keep their files, a consumer keeps the snapshots that it has not read, and
/// an unfinished export keeps its own.
///
/// If an expiry on a full disk is cut short, `clean` and `erase --purge` report missing files until
/// it is repeated with the same settings.
///
/// ```no_run
/// use std::time::Duration;
///
/// use blobflow_table::{Expire, Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let expire = Expire::new(Table::new("warehouse", "images")?).retain(Duration::from_secs(600));
/// println!("{} bytes freed", expire.run(|_done, _total| {}).await?.bytes);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Expire {
    table: Table,
    retention: SnapshotRetention,
    dry_run: bool,
}

impl Expire {
    /// Follows the table's options `snapshot.time-retained` and `snapshot.num-retained.*`.
    pub fn new(table: Table) -> Self {
        Self { table, retention: SnapshotRetention::default(), dry_run: false }
    }

    /// Keeps a snapshot for this long after the next has replaced it. Paimon's default is an hour.
    pub fn retain(mut self, age: Duration) -> Self {
        self.retention.age = Some(age);
        self
    }

    /// Keeps this many snapshots however old they are, and always one. Paimon's default is 10.
    pub fn keep(mut self, snapshots: u32) -> Self {
        self.retention.count = Some(snapshots);
        self
    }

    /// Counts what would go, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Expires all that is due. `progress` gets the number of files removed, and their total.
    pub async fn run(
        &self,
        progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<Expiry, TableError> {
        self.table.expire(&self.retention, self.dry_run, &progress).await
    }
}
