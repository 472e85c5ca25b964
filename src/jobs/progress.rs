//! How far a running job has got.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use blobflow_runtime::Metrics;

use super::summary::{Summary, Totals};

/// How far a job has got, over all its nodes.
///
/// ```
/// # fn show(job: &blobflow::runtime::JobHandle) {
/// let now = blobflow::Progress::of(job.metrics());
/// println!("{} rows written, {} committed", now.written_rows, now.committed.rows);
/// # }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What this run has committed.
    pub committed: Summary,
    /// The rows that this run has written, committed or not.
    pub written_rows: u64,
    /// How many it will write, judged by the share of its input that it has read.
    pub expected_rows: Option<u64>,
    /// The rows of the job's earlier runs, if it knows them.
    pub earlier_rows: Option<u64>,
    /// The bytes that it has fetched or, if it fetches nothing, written.
    pub bytes: u64,
    /// Its dead links by reason, committed or not.
    pub failures: BTreeMap<String, u64>,
    /// Failures that are held back in case of an outage.
    pub held_failures: u64,
    /// How many fetches wait for silent, down or busy hosts, and until when at most.
    pub waiting: Option<(u64, SystemTime)>,
}

impl Progress {
    /// Reads it from a job's metrics.
    pub fn of(metrics: &Metrics) -> Self {
        let totals = Totals(metrics.counters());
        let written_rows = totals.sum("written.rows");
        let expected = |share: f64| {
            let rows = totals.sum("restored.rows") + (totals.sum("rows") as f64 / share) as u64;
            rows.max(written_rows)
        };
        let until = Duration::from_secs(totals.sum("fetch.waiting_until"));
        Self {
            committed: Summary::of_totals(&totals),
            written_rows,
            // Lists measure their input in bytes, and a table in rows.
            expected_rows: share_read(&totals, "bytes")
                .or(share_read(&totals, "rows"))
                .map(expected),
            earlier_rows: totals.find("earlier.rows"),
            bytes: totals.find("fetch.bytes").unwrap_or(totals.sum("written.bytes")),
            failures: totals.by_reason("fetch.failed."),
            held_failures: totals.sum("fetch.held"),
            waiting: (totals.find("fetch.waiting").filter(|count| *count > 0))
                .zip(SystemTime::UNIX_EPOCH.checked_add(until)),
        }
    }
}

/// The share that this run has read of the input that earlier runs left to it.
fn share_read(totals: &Totals, unit: &str) -> Option<f64> {
    let [read, total, before] =
        ["read", "total", "skipped"].map(|name| totals.sum(&format!("{unit}_{name}")));
    match (read.checked_sub(before)?, total.checked_sub(before)?) {
        (_, 0) if total > 0 => Some(1.0),
        (0, _) | (_, 0) => None,
        (read, total) => Some((read as f64 / total as f64).min(1.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_counts_only_the_input_that_this_run_reads() {
        for unit in ["bytes", "rows"] {
            let metrics = Metrics::default();
            assert_eq!(Progress::of(&metrics).expected_rows, None);
            for (name, count) in [("total", 1000), ("skipped", 600), ("read", 700)] {
                metrics.counter(&format!("input.{unit}_{name}")).set(count);
            }
            metrics.counter("input.rows").set(450);
            metrics.counter("download.restored.rows").set(200);
            assert_eq!(Progress::of(&metrics).expected_rows, Some(2000));
        }
    }
}
