//! The course of one trial: when input flows, when the fault strikes, and how the job resumes.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::{FailPoints, Job, JobHandle, Outcome, RestartPolicy, Stream, lock};
use tokio::sync::watch;

use super::gate::{Flow, Gate};
use super::{Trial, Violation};

/// The parallelism of each run in turn.
const PARALLELISMS: [usize; 3] = [2, 3, 1];

#[derive(Clone)]
pub(super) enum Fault {
    None,
    Stop,
    Cancel,
    /// `point` fails `times` in a row. Then the job restarts in place, or else a new run resumes it.
    Error {
        point: String,
        times: u32,
        restarts: bool,
    },
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => write!(out, "with no fault"),
            Self::Stop => write!(out, "with stops"),
            Self::Cancel => write!(out, "with cancels"),
            Self::Error { point, times, restarts } => {
                let again = if *times > 1 { " and again in recovery" } else { "" };
                let resume = if *restarts { "a restart in place" } else { "a new run" };
                write!(out, "with an error at `{point}`{again}, and then {resume}")
            }
        }
    }
}

/// The source or sink under test, with the rest of its job.
pub(super) trait Subject {
    /// Adds all nodes to `job`, with [`Runs::gate`] right behind the source.
    async fn build(&self, job: &Job, runs: &Runs);

    /// Checks the output while no run is live and the job is not finished.
    async fn check_partial(&self, _runs: &Runs) -> Result<(), String> {
        Ok(())
    }

    /// Checks the output of the finished job.
    async fn check_complete(&self, runs: &Runs) -> Result<(), String>;
}

pub(super) struct Scenario {
    pub fault: Fault,
    pub timeout: Duration,
}

impl Scenario {
    /// Runs `course` as the trial with this number, and names the trial in its failure.
    pub(super) async fn run(
        &self,
        number: usize,
        course: impl AsyncFnOnce(&mut Runs) -> Result<(), String>,
    ) -> Result<(), Violation> {
        let trial = async {
            let runs = Runs::new(number, self.fault.clone());
            course(&mut runs.map_err(|it| format!("cannot make a scratch folder: {it}"))?).await
        };
        let hang = |_| Err(format!("the job hangs: it took over {:?}", self.timeout));
        let result = tokio::time::timeout(self.timeout, trial).await.unwrap_or_else(hang);
        result.map_err(|problem| Violation { trial: self.fault.to_string(), problem })
    }
}

#[derive(Default)]
struct Strikes {
    due: u32,
    done: u64,
}

/// The runs of one trial's job.
pub(super) struct Runs {
    live: Option<JobHandle>,
    pub trial: Trial,
    /// Holds the job's state and spill directories, apart from the subject's own folder.
    scratch: tempfile::TempDir,
    fault: Fault,
    fail_points: FailPoints,
    strikes: Arc<Mutex<Strikes>>,
    /// How many strikes there had been when the live run started.
    earlier_strikes: u64,
    flow: watch::Sender<Flow>,
    started: usize,
}

impl Runs {
    fn new(number: usize, fault: Fault) -> io::Result<Self> {
        let (fail_points, strikes) = (FailPoints::default(), Arc::<Mutex<Strikes>>::default());
        fail_points.on("source.drop_next", || Err(io::ErrorKind::Interrupted.into()));
        if let Fault::Error { point, .. } = &fault {
            let strikes = strikes.clone();
            fail_points.on(point, move || {
                let mut strikes = lock(&strikes);
                let Some(due) = strikes.due.checked_sub(1) else { return Ok(()) };
                *strikes = Strikes { due, done: strikes.done + 1 };
                Err(io::Error::other("an injected fault"))
            });
        }
        Ok(Self {
            live: None,
            trial: Trial { dir: tempfile::tempdir()?, number, parallelism: 1 },
            scratch: tempfile::tempdir()?,
            fault,
            fail_points,
            strikes,
            earlier_strikes: 0,
            flow: watch::Sender::default(),
            started: 0,
        })
    }

    pub(super) fn gate<T: Send + 'static>(&self, records: Stream<T>) -> Stream<T> {
        let flow = self.flow.clone();
        records.apply("conformance-gate", move || Gate::new(flow.clone()))
    }

    pub(super) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub(super) fn state_dir(&self) -> PathBuf {
        self.scratch().join("state")
    }

    pub(super) fn batches_passed(&self) -> u64 {
        self.flow.borrow().passed
    }

    /// The standard course. It holds back all but four batches until its last round.
    pub(super) async fn strike_thrice(&mut self, subject: &impl Subject) -> Result<(), String> {
        self.strike(subject).await?;
        self.pass_batch(subject).await?;
        self.checkpoint(subject).await?;
        self.pass_batch(subject).await?;
        self.strike(subject).await?;
        self.arm();
        self.finish(subject).await?;
        if matches!(self.fault, Fault::Error { .. }) && lock(&self.strikes).done == 0 {
            return Err("the job never reached that fail point".to_owned());
        }
        subject.check_complete(self).await?;
        lock(&self.strikes).due = 0;
        self.finish(subject).await?;
        subject.check_complete(self).await.map_err(|it| format!("when run again once done, {it}"))
    }

    fn arm(&self) {
        if let Fault::Error { times, .. } = self.fault {
            lock(&self.strikes).due = times;
        }
    }

    async fn strike(&mut self, subject: &impl Subject) -> Result<(), String> {
        self.arm();
        self.pass_batch(subject).await?;
        match self.fault {
            Fault::Stop => self.interrupt(subject, JobHandle::stop).await,
            Fault::Cancel => self.interrupt(subject, JobHandle::cancel).await,
            _ => self.checkpoint(subject).await,
        }
    }

    pub(super) async fn interrupt(
        &mut self,
        subject: &impl Subject,
        how: fn(&JobHandle),
    ) -> Result<(), String> {
        how(self.live(subject).await?);
        self.end(subject).await.map(drop)
    }

    /// Lets one more batch through, unless the input has ended.
    pub(super) async fn pass_batch(&mut self, subject: &impl Subject) -> Result<(), String> {
        self.flow.send_modify(|flow| flow.allowed = flow.passed + 1);
        let mut flow = self.flow.subscribe();
        loop {
            let live = self.live(subject).await?;
            tokio::select! {
                biased;
                _ = flow.wait_for(|flow| !flow.is_open()) => return Ok(()),
                () = live.ended() => {}
            }
            if self.end(subject).await? == Some(Outcome::Finished) {
                return Ok(());
            }
        }
    }

    pub(super) async fn checkpoint(&mut self, subject: &impl Subject) -> Result<(), String> {
        if self.live(subject).await?.checkpoint().await.is_err() {
            self.end(subject).await?;
        }
        Ok(())
    }

    /// Lets all input through, and resumes the job until it has finished.
    pub(super) async fn finish(&mut self, subject: &impl Subject) -> Result<(), String> {
        self.flow.send_modify(|flow| flow.allowed = u64::MAX);
        loop {
            self.live(subject).await?;
            match self.end(subject).await? {
                Some(Outcome::Finished) => return Ok(()),
                Some(other) => return Err(format!("the job ended as {other:?} by itself")),
                None => {}
            }
        }
    }

    /// The live run, which is started if there is none.
    async fn live(&mut self, subject: &impl Subject) -> Result<&JobHandle, String> {
        let handle = match self.live.take() {
            Some(handle) => handle,
            None => self.start(subject).await?,
        };
        Ok(self.live.insert(handle))
    }

    async fn start(&mut self, subject: &impl Subject) -> Result<JobHandle, String> {
        self.trial.parallelism = PARALLELISMS[self.started % PARALLELISMS.len()];
        self.started += 1;
        self.earlier_strikes = lock(&self.strikes).done;
        let mut job = Job::builder(self.state_dir())
            .name(format!("conformance-{}", self.trial.number))
            .checkpoint_every(Duration::MAX)
            .spill_root(self.scratch().join("spill"))
            .fail_points(self.fail_points.clone());
        if let Fault::Error { restarts: true, times, .. } = self.fault {
            let policy = RestartPolicy::up_to(3 * times + 1);
            job = job.restart(policy.backoff(Duration::ZERO, Duration::ZERO));
        }
        let job = job.build();
        subject.build(&job, self).await;
        job.start().await.map_err(|error| format!("the job did not start: {error}"))
    }

    /// Waits for the live run's end. Gives `None` if the injected fault ended it.
    async fn end(&mut self, subject: &impl Subject) -> Result<Option<Outcome>, String> {
        let Some(handle) = self.live.take() else { return Ok(None) };
        let restarts = handle.metrics().counter("job.restarts");
        let ending = handle.wait().await;
        let failures = restarts.get() + u64::from(ending.is_err());
        if failures > lock(&self.strikes).done - self.earlier_strikes {
            return Err(match ending {
                Err(error) => format!("the job failed by itself: {error}"),
                Ok(_) => "the job failed by itself, and restarted".to_owned(),
            });
        }
        let outcome = ending.ok();
        if outcome != Some(Outcome::Finished) {
            subject.check_partial(self).await?;
        }
        Ok(outcome)
    }
}
