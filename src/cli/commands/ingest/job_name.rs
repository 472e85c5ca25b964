//! Decides which jobs a run of `blobflow ingest` goes through.
//!
//! It starts as the job that `--job` or its paths name. If that meets a list which another job has
//! begun, it finishes, and the run goes on as the other job.

use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use blobflow::runtime::{Metrics, StateDir};
use blobflow::source::Files;
use blobflow::table::Table;

use super::Flags;
use crate::cli::Exit;

/// What one job of a run leaves to the next.
pub(super) struct Relay {
    pub started: Instant,
    lists: Option<Files>,
    /// The name of the job at hand, without the suffix of a shard.
    name: String,
    /// The folders in which its state may be, in order. `None` is the table's own.
    roots: Vec<Option<PathBuf>>,
    earlier: Metrics,
}

impl Relay {
    pub fn new(flags: &Flags) -> Self {
        let (lists, name, earlier) = Default::default();
        Self { started: Instant::now(), lists, name, roots: vec![flags.state_dir.clone()], earlier }
    }

    /// The input and the name of the job at hand. The first job reads `files`.
    pub fn job(&mut self, flags: &Flags, files: Files) -> (Files, String) {
        let mut files = self.lists.take().unwrap_or_else(|| {
            self.name = match &flags.job {
                Some(name) => name.clone(),
                None if files.can_resume() => flags.input.job_name(),
                None => {
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                    format!("pipe-{}-{}", now.as_millis(), std::process::id())
                }
            };
            files.skip_taken(flags.job.is_none())
        });
        self.lists = Some(files.successor());
        (files, self.name.clone())
    }

    /// Where the job at hand has its state, or else where a new job of this run gets it.
    pub async fn state_dir(
        &self,
        flags: &Flags,
        table: &Table,
        name: &str,
    ) -> Result<StateDir, Exit> {
        let below = |root: &Option<PathBuf>| match root {
            Some(root) => flags.table.storage()?.state_dir(root.join(name)).map_err(Exit::usage),
            None => Ok(table.state_dir(name)),
        };
        for root in self.roots.iter().filter(|_| self.roots.len() > 1) {
            if below(root)?.exists().await.map_err(Exit::failed)? {
                return below(root);
            }
        }
        below(&flags.state_dir)
    }

    /// Adds the counts of the run's earlier jobs to those of the job that has just started.
    pub fn count_in(&mut self, metrics: &Metrics) {
        let totals = [
            "sink.committed.",
            "sink.written.",
            "input.left_out.",
            "input.bad_records",
            "input.skipped_lists",
        ];
        for (name, count) in std::mem::replace(&mut self.earlier, metrics.clone()).counters() {
            if totals.iter().any(|total| name.starts_with(total)) {
                metrics.counter(&name).add(count);
            }
        }
    }

    /// Turns to the job that the finished one has handed over to, if there is one.
    pub fn pass_on(&mut self, flags: &Flags) -> bool {
        let Some((name, root)) = self.lists.as_mut().and_then(Files::next_job) else {
            return false;
        };
        // The state may have been copied to this run's folder. But a namesake's is elsewhere.
        self.roots = vec![flags.state_dir.clone(), root];
        if name == self.name {
            self.roots.reverse();
        }
        self.name = name;
        true
    }
}
