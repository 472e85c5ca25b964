//! The suite for sources.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use blobflow_runtime::{
    Job, Saved, Sink, SinkWriter, Snapshot, State, Stream, TaskContext, TaskError, async_trait,
    lock,
};

use super::scenario::{Runs, Subject};
use super::{Conformance, Trial, Violation, expect_exactly};

/// With fewer, some faults would not strike in the middle of the input.
const FEWEST_BATCHES: u64 = 5;

impl Conformance {
    /// Checks that a source gives the `expected` records exactly once, in any order.
    ///
    /// `source` is called for each run. It adds the source to the job, and may map its records to
    /// values that can be compared. The source must end, after at least five batches. Its `next` is
    /// also dropped at each wait in turn, to see that it is cancel-safe.
    pub async fn check_source<R: State + Clone + Ord + Debug>(
        &self,
        expected: impl IntoIterator<Item = R>,
        source: impl AsyncFn(&Job, &Trial) -> Stream<R>,
    ) -> Result<(), Violation> {
        let mut expected = Vec::from_iter(expected);
        expected.sort();
        for (number, scenario) in self.scenarios().iter().enumerate() {
            let collect = Collect(Arc::new(Mutex::new((0, Vec::new()))));
            let subject = SourceJob { source: &source, expected: &expected, collect };
            let course = async |runs: &mut Runs| {
                runs.strike_thrice(&subject).await?;
                match runs.batches_passed() {
                    FEWEST_BATCHES.. => Ok(()),
                    few => Err(format!(
                        "the source gave {few} batches, and the suite needs {FEWEST_BATCHES}; give \
                         it more input"
                    )),
                }
            };
            scenario.run(number, course).await?;
        }
        Ok(())
    }
}

struct SourceJob<'a, F, R> {
    source: &'a F,
    expected: &'a [R],
    collect: Collect<R>,
}

impl<F: AsyncFn(&Job, &Trial) -> Stream<R>, R: State + Clone + Ord + Debug> Subject
    for SourceJob<'_, F, R>
{
    async fn build(&self, job: &Job, runs: &Runs) {
        let records = (self.source)(job, &runs.trial).await;
        runs.gate(records).sink("conformance-sink", self.collect.clone());
    }

    async fn check_complete(&self, _: &Runs) -> Result<(), String> {
        expect_exactly(lock(&self.collect.0).1.clone(), self.expected)
    }
}

/// An exactly-once sink in memory: the last epoch that it committed, and its records.
#[derive(Clone)]
struct Collect<R>(Arc<Mutex<(u64, Vec<R>)>>);

struct Buffer<R>(Vec<R>);

#[async_trait]
impl<R: State> Sink for Collect<R> {
    type Writer = Buffer<R>;

    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Result<Buffer<R>, TaskError> {
        Ok(Buffer(Vec::new()))
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<R>) -> Result<(), TaskError> {
        let (committed, records) = &mut *lock(&self.0);
        if std::mem::replace(committed, epoch) < epoch {
            records.extend(sealed);
        }
        Ok(())
    }
}

#[async_trait]
impl<R: State> SinkWriter for Buffer<R> {
    type In = R;
    type Sealed = R;

    async fn write(&mut self, records: Vec<R>) -> Result<(), TaskError> {
        self.0.extend(records);
        Ok(())
    }

    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<R>, TaskError> {
        Ok(std::mem::take(&mut self.0))
    }
}
