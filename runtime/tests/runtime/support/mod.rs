//! A scratch job, nodes that a test can steer, and waits with a deadline.

mod database;
mod log;
mod nodes;
mod stores;
mod table;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow_runtime::{
    FailPoints, Job, JobBuilder, JobError, JobHandle, Outcome, RestartPolicy, TaskContext,
    TaskError,
};
use tempfile::TempDir;
use tokio::sync::watch;

pub use database::{Database, Flaw};
pub use log::{Log, Offsets, Reader};
pub use nodes::{BATCH, Deal, Numbers, Probe};
pub use stores::{Bucket, FewKeys};
pub use table::Table;

/// An interval or a delay that no test outlasts.
pub const NEVER: Duration = Duration::from_secs(3600);

/// Turns a hang into a failure that says where it was.
#[track_caller]
pub fn within<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let ended = tokio::time::timeout(Duration::from_secs(30), work).await;
        ended.unwrap_or_else(|_| panic!("the wait at {caller} does not end"))
    }
}

/// Waits for something that can only be polled, such as a counter.
pub async fn until(mut holds: impl FnMut() -> bool) {
    within(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

pub async fn until_count(handle: &JobHandle, counter: &str, least: u64) {
    until(|| handle.metrics().counter(counter).get() >= least).await;
}

pub async fn start(job: Job) -> JobHandle {
    within(job.start()).await.expect("the job starts")
}

pub async fn refusal(job: Job) -> JobError {
    within(job.start()).await.expect_err("the job is refused")
}

pub async fn checkpoint(handle: &JobHandle) -> u64 {
    within(handle.checkpoint()).await.expect("the checkpoint is committed")
}

/// Takes checkpoints until the table has so many rows.
pub async fn until_rows<T>(handle: &JobHandle, table: &Table<T>, least: usize) {
    within(async {
        while table.contents().rows.len() < least {
            checkpoint(handle).await;
        }
    })
    .await;
}

pub fn restarts(allowed: u32) -> RestartPolicy {
    RestartPolicy::up_to(allowed).backoff(Duration::ZERO, Duration::ZERO)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn since_1970(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs()
}

pub fn sorted<T: Ord>(mut all: Vec<T>) -> Vec<T> {
    all.sort();
    all
}

pub fn all(range: Range<u64>) -> Vec<u64> {
    range.collect()
}

pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(dir).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The task's name and its cause.
#[track_caller]
pub fn task_failure(ending: Result<Outcome, JobError>) -> (String, String) {
    match ending {
        Err(JobError::Task { task, cause, .. }) => (task, cause.to_string()),
        other => panic!("expected a task's failure, got {other:?}"),
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Error,
    Panic,
    Interrupt,
}

/// Lets a test's own nodes reach the job's fail points.
#[derive(Clone)]
pub struct Points(TaskContext);

impl Points {
    pub fn reach(&self, name: &str) -> Result<(), TaskError> {
        self.0.fail_point(name).map_err(|error| match error.kind() {
            io::ErrorKind::Interrupted => TaskError::Cancelled,
            _ => error.into(),
        })
    }
}

/// What outlives the runs of one job.
pub struct Rig {
    pub faults: FailPoints,
    pub points: Points,
    /// How many records each source may produce before it waits.
    allowance: watch::Sender<u64>,
    dir: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let (dir, faults) = (tempfile::tempdir().unwrap(), FailPoints::default());
        let points = Points(TaskContext::for_test(dir.path(), faults.clone()));
        Self { faults, points, allowance: watch::Sender::new(u64::MAX), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn builder(&self) -> JobBuilder {
        Job::builder(self.path("state"))
            .spill_root(self.path("spill"))
            .checkpoint_every(NEVER)
            .fail_points(self.faults.clone())
    }

    pub fn job(&self) -> Job {
        self.builder().build()
    }

    pub fn numbers(&self, range: Range<u64>) -> Numbers {
        Numbers::new(range, self.allowance.subscribe(), self.points.clone())
    }

    pub fn table<T>(&self) -> Table<T> {
        Table::new(self.points.clone())
    }

    pub fn allow(&self, records: u64) {
        self.allowance.send_replace(records);
    }

    pub fn allow_all(&self) {
        self.allow(u64::MAX);
    }

    /// Makes every visit of `point` end in `fault`.
    pub fn inject(&self, point: &str, fault: Fault) {
        let message = format!("broken {point}");
        self.faults.on(point, move || match fault {
            Fault::Error => Err(io::Error::other(message.clone())),
            Fault::Panic => panic!("{message}"),
            Fault::Interrupt => Err(io::ErrorKind::Interrupted.into()),
        });
    }

    pub fn repair(&self, point: &str) {
        self.faults.on(point, || Ok(()));
    }

    /// A job that copies `0..records` into `table`.
    pub fn copy(&self, builder: JobBuilder, records: u64, table: &Table<u64>) -> Job {
        let job = builder.build();
        job.source("numbers", self.numbers(0..records))
            .route("deal", Deal::default(), 2)
            .sink("rows", table.clone());
        job
    }

    /// Waits for the ending, and checks that it left no spill directory.
    pub async fn end(&self, handle: JobHandle) -> Result<Outcome, JobError> {
        let ending = within(handle.wait()).await;
        assert_eq!(names_in(&self.path("spill")), [""; 0], "left after {ending:?}");
        ending
    }

    pub async fn run(&self, job: Job) -> Result<Outcome, JobError> {
        self.end(start(job).await).await
    }

    pub async fn finish(&self, job: Job) {
        assert_eq!(self.run(job).await.unwrap(), Outcome::Finished);
    }

    pub async fn stop(&self, handle: JobHandle) {
        handle.stop();
        assert_eq!(self.end(handle).await.unwrap(), Outcome::Stopped);
    }

    pub async fn cancel(&self, handle: JobHandle) {
        handle.cancel();
        assert_eq!(self.end(handle).await.unwrap(), Outcome::Cancelled);
    }
}
