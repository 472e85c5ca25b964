//! Passes the input from a job that has met another job's unfinished list to that job.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Dataset;
use super::position::Entry;
use crate::formats::List;

/// Where a [`Files`](crate::Files) records its lists, and what it shares with its successors.
#[derive(Clone, Default)]
pub(crate) struct Taking {
    pub dataset: Option<Arc<dyn Dataset>>,
    /// Whether the caller goes on with [`Handover::next_job`].
    pub has_successor: bool,
    pub handover: Arc<Mutex<Handover>>,
}

#[derive(Default)]
pub(crate) struct Handover {
    /// The job to run next, and the folder of its state folder if that is not the dataset's own.
    pub next_job: Option<(String, Option<PathBuf>)>,
    /// The jobs and lists of all handovers so far.
    pub passed: HashSet<(String, String)>,
    /// After a handover, the pipes that have given no row yet.
    pub pipes: Option<VecDeque<List>>,
    /// The lists that the earlier jobs have read or skipped.
    pub seen: Vec<Arc<BTreeMap<String, Entry>>>,
    /// The rows that they have counted towards a limit, by their state folders.
    pub rows: BTreeMap<PathBuf, u64>,
}

impl Taking {
    pub fn handover(&self) -> MutexGuard<'_, Handover> {
        blobflow_runtime::lock(&self.handover)
    }

    /// Whether another job has handed its input over to this one.
    pub fn is_guest(&self) -> bool {
        !self.handover().passed.is_empty()
    }
}
