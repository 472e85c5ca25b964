//! Passes the input from a job that has met another job's unfinished list to that job.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::list::List;
use crate::progress::Entry;

/// Shared by a [`Files`](crate::Files) and its successors.
#[derive(Clone, Default)]
pub(crate) struct Handover(Arc<Mutex<Baton>>);

#[derive(Default)]
pub(crate) struct Baton {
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

impl Handover {
    pub fn lock(&self) -> MutexGuard<'_, Baton> {
        blobflow_runtime::lock(&self.0)
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Handover")
    }
}
