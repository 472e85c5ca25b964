//! The suite for sinks.

use std::path::Path;
use std::{fs, io};

use blobflow_runtime::{
    Job, JobHandle, JobState, Route, Source, StateError, Stream, TaskContext, TaskError,
    async_trait, task_for_key,
};

use super::scenario::{Fault, Runs, Scenario, Subject};
use super::{Conformance, Trial, Violation, expect_exactly, expect_none, surplus};

const SOURCE: &str = "conformance-ids";
const BATCH: u64 = 6;

impl Conformance {
    /// How many ids [`check_sink`](Self::check_sink) sends, from 0.
    pub const IDS: u64 = 6 * BATCH;

    /// Checks that a sink publishes each record exactly once, and none before its checkpoint is
    /// stored. A last trial rolls the job's state back, which the sink must refuse or survive.
    ///
    /// `write` is called for each run. It makes a record of each id, and ends the stream in the
    /// sink. `read` gives the ids that a reader of the destination sees. Each trial needs a new
    /// destination, such as [`Trial::dir`].
    pub async fn check_sink(
        &self,
        write: impl AsyncFn(Stream<u64>, &Trial),
        read: impl AsyncFn(&Trial) -> Vec<u64>,
    ) -> Result<(), Violation> {
        let subject = SinkJob { write, read, allows_early_output: self.allows_early_output };
        let scenarios = self.scenarios();
        for (number, scenario) in scenarios.iter().enumerate() {
            scenario.run(number, async |runs| runs.strike_thrice(&subject).await).await?;
        }
        let last = Scenario { fault: Fault::None, timeout: self.timeout };
        let result = last.run(scenarios.len(), async |runs| roll_back(runs, &subject).await).await;
        result.map_err(|it| Violation { trial: "with state older than the output".into(), ..it })
    }
}

/// Finishes the job, puts an earlier copy of its state back, and runs it again.
async fn roll_back(runs: &mut Runs, subject: &impl Subject) -> Result<(), String> {
    let (state, backup) = (runs.state_dir(), runs.scratch().join("backup"));
    runs.pass_batch(subject).await?;
    runs.interrupt(subject, JobHandle::stop).await?;
    replace_dir(&state, &backup).map_err(|error| error.to_string())?;
    runs.finish(subject).await?;
    replace_dir(&backup, &state).map_err(|error| error.to_string())?;
    // Checkpoints at other places than before give the same epochs other records.
    let _may_be_refused = async {
        runs.pass_batch(subject).await?;
        runs.checkpoint(subject).await?;
        runs.finish(subject).await
    }
    .await;
    subject.check_complete(runs).await
}

fn replace_dir(from: &Path, to: &Path) -> io::Result<()> {
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        fs::copy(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}

struct SinkJob<W, R> {
    write: W,
    read: R,
    allows_early_output: bool,
}

impl<W: AsyncFn(Stream<u64>, &Trial), R: AsyncFn(&Trial) -> Vec<u64>> Subject for SinkJob<W, R> {
    async fn build(&self, job: &Job, runs: &Runs) {
        let ids = runs.gate(job.source(SOURCE, Ids(0)));
        let ids = ids.route("conformance-route", ById, runs.trial.parallelism());
        (self.write)(ids, &runs.trial).await;
    }

    async fn check_partial(&self, runs: &Runs) -> Result<(), String> {
        let stored = match self.allows_early_output {
            true => Conformance::IDS,
            false => stored_position(&runs.state_dir()).map_err(|error| error.to_string())?,
        };
        let mut visible = (self.read)(&runs.trial).await;
        visible.sort_unstable();
        let early: Vec<_> = visible.iter().filter(|id| **id >= stored).collect();
        expect_none(&early, "visible before their checkpoint is stored")?;
        expect_none(&surplus(&visible, &Vec::from_iter(0..stored)), "repeated")
    }

    async fn check_complete(&self, runs: &Runs) -> Result<(), String> {
        expect_exactly((self.read)(&runs.trial).await, &Vec::from_iter(0..Conformance::IDS))
    }
}

/// How many ids the job's last checkpoint covers.
fn stored_position(state_dir: &Path) -> Result<u64, StateError> {
    let Some(state) = JobState::read(state_dir)? else { return Ok(0) };
    Ok(state.saved(SOURCE).all()?.pop().unwrap_or(0))
}

struct Ids(u64);

#[async_trait]
impl Source for Ids {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, position: Option<u64>) -> Result<(), TaskError> {
        self.0 = position.unwrap_or(0);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let batch = self.0..Conformance::IDS.min(self.0 + BATCH);
        self.0 = batch.end;
        Ok((!batch.is_empty()).then(|| batch.collect()))
    }

    fn position(&self) -> u64 {
        self.0
    }
}

#[derive(Clone)]
struct ById;

impl Route<u64> for ById {
    fn route(&mut self, _: usize, ids: Vec<u64>, to: &mut [Vec<u64>]) -> Result<(), TaskError> {
        ids.into_iter().for_each(|id| to[task_for_key(&id, to.len())].push(id));
        Ok(())
    }
}
