//! Checks that a source or a sink keeps every record exactly once through faults.

mod gate;
mod scenario;
mod sink;
mod source;

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use self::scenario::{Fault, Scenario};

/// The runtime's fail points, in the order in which a checkpoint passes them.
const CHECKPOINT_STEPS: [&str; 5] = [
    "checkpoint.before_save",
    "checkpoint.before_publish",
    "checkpoint.after_save",
    "commit.after",
    "commit.after_record",
];

/// The conformance suites: [`check_source`](Self::check_source) and
/// [`check_sink`](Self::check_sink).
///
/// A suite runs a number of trials, each a job with one kind of fault. The fault strikes at the
/// job's first checkpoint, at one in the middle and at the last. The kinds are an error between
/// checkpoints, one at each step of a checkpoint, one in the commit that recovery repeats, a cancel
/// and a stop. Each error is tried twice: the job restarts in place, or a new run resumes it at
/// another parallelism.
#[derive(Clone, Debug)]
#[must_use]
pub struct Conformance {
    fail_points: Vec<String>,
    timeout: Duration,
    allows_early_output: bool,
}

impl Default for Conformance {
    fn default() -> Self {
        Self {
            fail_points: Vec::new(),
            timeout: Duration::from_secs(60),
            allows_early_output: false,
        }
    }
}

impl Conformance {
    /// The standard trials.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds trials that fail where your node calls
    /// [`TaskContext::fail_point`](blobflow_runtime::TaskContext::fail_point) with `name`.
    pub fn fail_point(mut self, name: impl Into<String>) -> Self {
        self.fail_points.push(name.into());
        self
    }

    /// Lets a sink publish records before their checkpoint is stored. That suits one that
    /// overwrites by key, so that a record which it gets again leaves no trace.
    pub fn allow_early_output(mut self, allow: bool) -> Self {
        self.allows_early_output = allow;
        self
    }

    /// How long a trial may take before it counts as a hang. The default is a minute.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    fn scenarios(&self) -> Vec<Scenario> {
        let points = [gate::BETWEEN_CHECKPOINTS, gate::AT_BARRIER].into_iter();
        let points = points.chain(CHECKPOINT_STEPS).chain(self.fail_points.iter().map(|it| &**it));
        // The second visit in a row to `commit.after` is in recovery.
        let errors = points.map(|point| (point, 1)).chain([("commit.after", 2)]);
        let errors = errors.flat_map(|(point, times)| {
            [false, true].map(|restarts| Fault::Error { point: point.to_owned(), times, restarts })
        });
        let faults = [Fault::None, Fault::Stop, Fault::Cancel].into_iter().chain(errors);
        faults.map(|fault| Scenario { fault, timeout: self.timeout }).collect()
    }
}

/// What your functions need to know about the run that they build or read.
#[derive(Debug)]
pub struct Trial {
    dir: tempfile::TempDir,
    number: usize,
    parallelism: usize,
}

impl Trial {
    /// A folder that is empty when the trial begins, and that all of its runs share.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The trial's number within its suite, to name a destination that is no folder.
    pub fn number(&self) -> usize {
        self.number
    }

    /// How many tasks this run should have.
    pub fn parallelism(&self) -> usize {
        self.parallelism
    }
}

/// The first trial that went wrong, and how.
#[derive(thiserror::Error)]
#[error("{trial}: {problem}")]
pub struct Violation {
    trial: String,
    problem: String,
}

blobflow_runtime::debug_as_display!(Violation);

/// The records of `all` beyond those of `others`, where repeats count. Both are sorted.
fn surplus<'a, R: Ord>(all: &'a [R], others: &[R]) -> Vec<&'a R> {
    let mut others = others.iter().peekable();
    let is_unmatched = |record: &&R| {
        while others.next_if(|other| other < record).is_some() {}
        others.next_if_eq(record).is_none()
    };
    all.iter().filter(is_unmatched).collect()
}

/// Fails if there are any `records`, with `what` as the verb of the message.
fn expect_none<R: Debug>(records: &[R], what: &str) -> Result<(), String> {
    match records.first() {
        Some(first) => {
            Err(format!("records are {what}: {} in all, such as {first:?}", records.len()))
        }
        None => Ok(()),
    }
}

fn expect_exactly<R: Ord + Debug>(mut found: Vec<R>, expected: &[R]) -> Result<(), String> {
    found.sort();
    expect_none(&surplus(expected, &found), "lost")?;
    expect_none(&surplus(&found, expected), "repeated or unexpected")
}
