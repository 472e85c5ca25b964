//! A compaction and an expiry in one.

use super::compact::Compact;
use super::expire::Expire;
use crate::{ReadError, Table};

/// One round of the upkeep that a sink can do beside its job: a
/// [tiered](Compact::tiered) compaction, BLOBs included, and an expiry by the table's options.
///
/// It does nothing to a table that does not exist yet, and leaves the compaction out while another
/// is running.
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let table = blobflow_table::Table::new("warehouse", "images")?;
/// blobflow_table::tidy(&table).await?;
/// # Ok(()) }
/// ```
pub async fn tidy(table: &Table) -> Result<(), ReadError> {
    if table.load().await?.is_none() {
        return Ok(());
    }
    let mut compacted = Ok(());
    if !table.is_being_rewritten().await? {
        let compact = Compact::new(table.clone()).blobs(true).tiered(true);
        compacted = compact.run(|_, _| {}).await.map(drop);
    }
    // A compaction may fail for want of space, which the expiry can free.
    Expire::new(table.clone()).run(|_, _| {}).await?;
    compacted
}
