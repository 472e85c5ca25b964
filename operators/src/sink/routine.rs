//! Compacts and expires again and again, beside a job.

use std::time::Duration;

use blobflow_runtime::TaskContext;
use blobflow_table::{Table, tidy};
use tokio::sync::watch;

/// A round starts after this many commits.
const COMMITS_A_ROUND: u64 = 10;
/// A quiet job starts one too, because its snapshots go on ageing.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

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
