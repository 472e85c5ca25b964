//! What a run of any job has committed.

use std::collections::BTreeMap;
use std::fmt;

use blobflow_runtime::Metrics;
use bytesize::ByteSize;
use serde::Serialize;

/// What one run of a job has committed, over all its sinks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Rows.
    pub rows: u64,
    /// The bytes of their BLOBs.
    pub bytes: u64,
    /// Elements that are NULL for a dead link, by [reason](crate::fetch::Reason::as_str).
    pub nulls: BTreeMap<String, u64>,
    /// The job's last snapshot, from this run or an earlier one.
    pub snapshot: Option<u64>,
    /// Records of the lists that were set aside.
    pub bad_records: u64,
    /// Rows of the lists that were not chosen, by reason: `where`, `distinct`, `existing`, or `taken`
    /// for the start of a list that was taken before.
    pub left_out: BTreeMap<String, u64>,
    /// Lists that were left out whole, because they had been taken before.
    pub skipped_lists: u64,
    /// BLOBs of a primary-key table that stayed, although their upsert did not fetch them.
    pub kept: u64,
    /// BLOBs of a primary-key table that became NULL, because their key got a new URL that failed.
    pub replaced_by_null: u64,
    /// What a job that writes samples has published.
    #[serde(flatten)]
    pub samples: Option<SampleCounts>,
    /// What a retry has done.
    #[serde(flatten)]
    pub retry: Option<RetryCounts>,
}

/// The part of a [`Summary`] that a download or an export adds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SampleCounts {
    /// Rows that gave a sample.
    pub samples: u64,
    /// Rows that gave none.
    pub skipped: u64,
    /// Whole shards.
    pub shards: u64,
}

/// The part of a [`Summary`] that a retry adds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RetryCounts {
    /// NULLs that now hold bytes.
    pub filled: u64,
    /// NULLs that were not tried, by reason.
    pub skipped: BTreeMap<String, u64>,
}

/// A job's counters, which are named `NODE.NAME`, added up over its nodes.
pub(super) struct Totals(pub BTreeMap<String, u64>);

impl Totals {
    fn all(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        self.0.iter().filter_map(|(name, n)| name.split_once('.').map(|it| (it.0, it.1, *n)))
    }

    /// `None` if no node keeps that counter.
    pub fn find(&self, name: &str) -> Option<u64> {
        self.all().filter(|it| it.1 == name).map(|it| it.2).reduce(u64::saturating_add)
    }

    pub fn sum(&self, name: &str) -> u64 {
        self.find(name).unwrap_or(0)
    }

    pub fn by_reason(&self, prefix: &str) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for (_, name, count) in self.all() {
            if let Some(reason) = name.strip_prefix(prefix) {
                *counts.entry(reason.to_owned()).or_default() += count;
            }
        }
        counts
    }
}

impl Summary {
    /// Reads the summary from a job's metrics, while it runs or after.
    pub fn of(metrics: &Metrics) -> Self {
        Self::of_totals(&Totals(metrics.counters()))
    }

    pub(super) fn of_totals(totals: &Totals) -> Self {
        // Nodes that read a table have a `snapshot` counter too, so take only those that commit.
        let commits = |node: &str| totals.0.contains_key(&format!("{node}.commit.conflicts"));
        let snapshots = totals.all().filter(|it| it.1 == "snapshot" && it.2 > 0 && commits(it.0));
        Self {
            rows: totals.sum("committed.rows"),
            bytes: totals.sum("committed.bytes"),
            nulls: totals.by_reason("committed.null."),
            snapshot: snapshots.map(|it| it.2).max(),
            bad_records: totals.sum("bad_records"),
            left_out: totals.by_reason("left_out."),
            kept: totals.sum("committed.kept"),
            skipped_lists: totals.sum("skipped_lists"),
            replaced_by_null: totals.sum("committed.replaced_by_null"),
            samples: totals.find("committed.samples").map(|samples| SampleCounts {
                samples,
                // An export's source counts those that it does not pass on to be listed.
                skipped: totals.sum("committed.skipped").max(totals.sum("skipped")),
                shards: totals.sum("committed.shards"),
            }),
            retry: (totals.find("committed.filled"))
                .map(|filled| RetryCounts { filled, skipped: totals.by_reason("skipped.") }),
        }
    }
}

/// Shows a total on a new line, and below it a line for each kind, largest first.
#[doc(hidden)]
pub fn by_count(title: &str, counts: &BTreeMap<String, u64>) -> String {
    let mut kinds: Vec<_> = counts.iter().collect();
    kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let total = format!("\n{title:10}{}", counts.values().sum::<u64>());
    kinds.iter().fold(total, |text, (kind, count)| format!("{text}\n{:10}{count} {kind}", ""))
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let size = ByteSize(self.bytes);
        match (&self.samples, &self.retry) {
            (Some(SampleCounts { samples, skipped, shards }), _) => {
                write!(out, "samples   {samples} ({size})")?;
                if *shards > 0 {
                    write!(out, "\nshards    {shards}")?;
                }
                write!(out, "\nskipped   {skipped}")?;
            }
            (_, Some(retry)) => write!(out, "filled    {} ({size})", retry.filled)?,
            _ => write!(out, "rows      {}\nbytes     {size}", self.rows)?,
        }
        // An export skips its table's NULLs without counting them by reason.
        if self.samples.is_none() || !self.nulls.is_empty() {
            out.write_str(&by_count("NULLs", &self.nulls))?;
        }
        let not_retried = self.retry.iter().map(|retry| ("skipped", &retry.skipped));
        for (title, counts) in not_retried.chain([("left out", &self.left_out)]) {
            if !counts.is_empty() {
                out.write_str(&by_count(title, counts))?;
            }
        }
        for (title, count, what) in [
            ("kept", self.kept, "BLOBs that were not fetched again"),
            ("replaced", self.replaced_by_null, "BLOBs with NULL"),
            ("lists", self.skipped_lists, "skipped as already taken"),
            ("set aside", self.bad_records, "bad records"),
        ] {
            if count > 0 {
                write!(out, "\n{title:10}{count} {what}")?;
            }
        }
        match self.snapshot {
            Some(id) => write!(out, "\nsnapshot  {id}"),
            None if self.samples.is_none() => write!(out, "\nsnapshot  none"),
            None => Ok(()),
        }
    }
}
