//! The jobs that write to a table.

use std::collections::BTreeMap;

use blobflow_lists::FilesPosition;
use blobflow_operators::sink::saved_rows;
use blobflow_runtime::JobState;
use blobflow_table::TableScan;
use blobflow_table::files::{file_tag, is_blob_file, tag_in};
use paimon::DataSplit;
use serde::Serialize;

use super::Inspector;
use super::states::job_name;
use crate::jobs::RETRY_STATE;
use crate::jobs::error::Error;

/// One job's progress.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// The job's name. `blobflow retry` runs as `.retry`.
    pub name: String,
    /// What it is doing.
    pub phase: Phase,
    /// The rows that it wrote to the table's current files. A retry writes none.
    pub rows: u64,
    /// Its last snapshot.
    pub snapshot: Option<i64>,
    /// When that was committed, in milliseconds since 1970.
    pub committed_at: Option<u64>,
    /// How many list files it had read to their end at its last checkpoint.
    pub lists_done: Option<usize>,
    /// How many rows it had read and not yet written at that checkpoint.
    pub rows_waiting: Option<usize>,
    /// Why its state cannot be read.
    pub problem: Option<String>,
}

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// A run is alive.
    Running,
    /// Its last run reached the end of its input.
    Finished,
    /// Its last run stopped, failed or was killed.
    Interrupted,
    /// Its last run ended between a checkpoint and that checkpoint's commit.
    CommitPending,
    /// Its state is elsewhere, gone or unreadable.
    #[default]
    Unknown,
}

impl Phase {
    pub(super) fn of(state: &JobState) -> Self {
        match state {
            _ if state.is_live() => Self::Running,
            _ if state.has_pending_commit() => Self::CommitPending,
            _ if state.is_finished() => Self::Finished,
            _ => Self::Interrupted,
        }
    }
}

impl Inspector {
    pub(super) async fn jobs(
        &self,
        scan: &TableScan,
        parts: &[DataSplit],
    ) -> Result<Vec<JobStatus>, Error> {
        // The key is the tag that a job puts into its files' names.
        let mut jobs = BTreeMap::<String, JobStatus>::new();
        for snapshot in scan.snapshots().await? {
            let user = snapshot.commit_user();
            if let ["blobflow", _sink, name, id] = user.split('.').collect::<Vec<_>>()[..] {
                let job = jobs.entry(file_tag(user)).or_default();
                job.name = if name.is_empty() { format!("{id:.12}") } else { name.to_owned() };
                if job.snapshot < Some(snapshot.id()) {
                    job.snapshot = Some(snapshot.id());
                    job.committed_at = Some(snapshot.time_millis());
                }
            }
        }
        for part in parts {
            let files = part.data_files().iter().filter(|file| !is_blob_file(file));
            // Several files can cover the same rows. The oldest added them, and the others patch
            // them.
            let oldest = files.clone().map(|file| file.min_sequence_number).min();
            let adds_rows = |file: &&paimon::spec::DataFileMeta| {
                file.first_row_id.is_none() || Some(file.min_sequence_number) == oldest
            };
            for file in files.filter(adds_rows) {
                if let Some(job) = tag_in(&file.file_name).and_then(|it| jobs.get_mut(it)) {
                    job.rows += file.row_count.cast_unsigned();
                }
            }
        }
        let mut all = Vec::new();
        for (folder, state) in self.states(&Default::default()).await? {
            let ids = state.iter().flat_map(|state| state.ids());
            let known =
                ids.filter_map(|id| jobs.remove(&file_tag(id))).max_by_key(|it| it.snapshot);
            let mut job = JobStatus { name: job_name(&folder), ..known.unwrap_or_default() };
            match state {
                Ok(state) => job.read(&state),
                Err(error) => job.problem = Some(error.to_string()),
            }
            all.push(job);
        }
        all.extend(jobs.into_values());
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }
}

impl JobStatus {
    fn read(&mut self, state: &JobState) {
        self.phase = Phase::of(state);
        if self.name == RETRY_STATE {
            return;
        }
        // Only `Ingest` is known to name its nodes `input` and `sink`. Other jobs may lack these
        // figures.
        let position = state.saved("input").all::<FilesPosition>().ok().and_then(|mut it| it.pop());
        self.lists_done = position.map(|position| position.finished_files());
        self.rows_waiting = self.lists_done.and(saved_rows(&state.saved("sink")));
    }
}
