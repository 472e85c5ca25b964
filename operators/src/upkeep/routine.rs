//! Compacts and expires again and again, beside a job.

use std::time::Duration;

use blobflow_runtime::TaskContext;
use blobflow_table::{Compact, ReadError, Table};
use tokio::sync::watch;

use super::Expire;

/// A round starts after this many commits.
const COMMITS_A_ROUND: u64 = 10;
/// A quiet job starts one too, because its snapshots go on ageing.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// One round of what [`BlobSink::upkeep`](crate::sink::BlobSink::upkeep) does beside a job: a
/// [tiered](Compact::tiered) compaction, BLOBs included, and an expiry by the table's options.
///
/// It does nothing to a table that does not exist yet, and leaves the compaction out while another
/// is running.
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let table = blobflow::table::Table::new("warehouse", "images")?;
/// blobflow::upkeep::tidy(&table).await?;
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

/// Tidies `table` until the task ends. The job counts its commits in the returned sender.
pub(crate) fn tidy_in_background(table: Table, context: &TaskContext) -> watch::Sender<u64> {
    let ((sender, mut commits), task) = (watch::channel(0), context.clone());
    let (rounds, failures) = (context.counter("upkeep.rounds"), context.counter("upkeep.failures"));
    let routine = async move {
        let mut last_warning = None;
        loop {
            let next = *commits.borrow() + COMMITS_A_ROUND;
            let warning = tidy(&table).await.err().map(|error| error.to_string());
            if let Some(error) = &warning {
                failures.add(1);
                if warning != last_warning {
                    tracing::warn!(%error, "upkeep failed; the job goes on, and will try it again");
                }
            }
            last_warning = warning;
            rounds.add(1);
            let is_due = commits.wait_for(|count| *count >= next);
            if let Ok(Err(_)) = tokio::time::timeout(LONGEST_PAUSE, is_due).await {
                return;
            }
        }
    };
    context.spawn(async move {
        tokio::select! {
            () = task.stopping() => Ok(()),
            () = routine => Ok(()),
        }
    });
    sender
}
