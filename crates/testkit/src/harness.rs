//! Runs one operator with no job around it.

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow_runtime::{
    Clock, FailPoints, Job, JobError, Load, Operator, Snapshot, TaskContext, TaskError, TestTask,
    Watermark, task_for_key,
};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::task::coop::unconstrained;

/// Gives a record's task, out of so many.
type Router<T> = Box<dyn FnMut(&T, usize) -> usize + Send>;

/// What the tasks of a [`Harness`] saved. A harness of any operator can restore it.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    epoch: u64,
    tasks: Arc<[Snapshot]>,
}

/// Feeds an operator, moves its clock or its watermark, saves it and restores it.
///
/// Each method returns what the operator has emitted, task by task. The clock starts in 1970.
///
/// ```
/// use blobflow_runtime::{Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
/// use blobflow_testkit::Harness;
///
/// #[derive(Default)]
/// struct Total(u64);
///
/// #[async_trait]
/// impl Operator for Total {
///     type In = u64;
///     type Out = u64;
///
///     async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
///         self.0 = saved.share::<u64>()?.into_iter().sum();
///         Ok(())
///     }
///
///     async fn process(&mut self, numbers: Vec<u64>) -> Result<Vec<u64>, TaskError> {
///         self.0 += numbers.iter().sum::<u64>();
///         Ok(vec![self.0])
///     }
///
///     fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
///         Ok(snapshot.put(&self.0)?)
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), blobflow_runtime::JobError> {
/// let mut harness = Harness::open(2, Total::default).await?;
/// assert_eq!(harness.feed([3, 4]).await?, [3, 4]);
/// let saved = harness.snapshot().await?;
/// harness.restore(&saved, 1).await?;
/// assert_eq!(harness.feed([1]).await?, [8]);
/// # Ok(()) }
/// ```
pub struct Harness<O: Operator> {
    make: Box<dyn Fn() -> O + Send>,
    router: Router<O::In>,
    clock: Clock,
    faults: FailPoints,
    epoch: u64,
    tasks: Vec<Task<O>>,
}

impl<O: Operator> Harness<O> {
    /// Opens `parallelism` operators with no state. Records are dealt to them in turn.
    ///
    /// # Panics
    /// If `parallelism` is 0.
    pub async fn open(
        parallelism: usize,
        make: impl Fn() -> O + Send + 'static,
    ) -> Result<Self, JobError> {
        let mut turns = 0..;
        let mut harness = Self {
            make: Box::new(make),
            router: Box::new(move |_, tasks| turns.next().unwrap_or(0) % tasks),
            clock: Clock::manual(UNIX_EPOCH),
            faults: FailPoints::default(),
            epoch: 0,
            tasks: Vec::new(),
        };
        harness.restore(&Checkpoint::default(), parallelism).await?;
        Ok(harness)
    }

    /// Sends each record to the task that [owns](TaskContext::owns) its key.
    #[must_use]
    pub fn key_by<K: Hash>(mut self, key: impl Fn(&O::In) -> K + Send + 'static) -> Self {
        self.router = Box::new(move |record, tasks| task_for_key(&key(record), tasks));
        self
    }

    /// Gives each task its share of `records` as one batch. It does not wait for background work.
    pub async fn feed(
        &mut self,
        records: impl IntoIterator<Item = O::In>,
    ) -> Result<Vec<O::Out>, JobError> {
        let mut batches: Vec<_> = self.tasks.iter().map(|_| Vec::new()).collect();
        for record in records {
            batches[(self.router)(&record, self.tasks.len())].push(record);
        }
        let mut batches = batches.into_iter();
        self.each(|operator| feed(operator, batches.next().unwrap_or_default())).await
    }

    /// Moves the clock, and lets the timers fire that are then due.
    pub async fn advance_clock(&mut self, by: Duration) -> Result<Vec<O::Out>, JobError> {
        self.clock.advance(by);
        self.each(advance_while_ready).await
    }

    /// Gives every task the watermark `time`, and lets the timers fire that are then due.
    pub async fn advance_watermark(&mut self, time: SystemTime) -> Result<Vec<O::Out>, JobError> {
        let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let nanos = since_1970.as_nanos().try_into().unwrap_or(i64::MAX);
        self.each(|operator| pass(operator, Watermark { nanos, is_idle: false })).await
    }

    /// Waits until every task is [idle](Load::Idle).
    pub async fn settle(&mut self) -> Result<Vec<O::Out>, JobError> {
        self.each(settle).await
    }

    /// Ends the input, waits until every task is idle, and calls [`Operator::finish`].
    pub async fn finish(&mut self) -> Result<Vec<O::Out>, JobError> {
        self.each(finish).await
    }

    /// Saves every task, and fails as a job would on state that cannot be read back.
    pub async fn snapshot(&mut self) -> Result<Checkpoint, JobError> {
        self.epoch += 1;
        let (epoch, mut tasks) = (self.epoch, Vec::new());
        for Task { operator, host } in &mut self.tasks {
            host.run(operator.flush()).await?;
            tasks.push(host.run(async { host.snapshot(epoch, |it| operator.save(it)) }).await?);
        }
        Ok(Checkpoint { epoch, tasks: tasks.into() })
    }

    /// Drops the operators as a crash would, and opens `parallelism` new ones from `checkpoint`.
    ///
    /// # Panics
    /// If `parallelism` is 0.
    pub async fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        parallelism: usize,
    ) -> Result<(), JobError> {
        assert!(parallelism > 0, "a parallelism must be at least 1");
        self.tasks.clear();
        self.epoch = checkpoint.epoch;
        // No state folder is made, because no job starts.
        let job =
            Job::builder("harness").clock(self.clock.clone()).fail_points(self.faults.clone());
        for index in 0..parallelism {
            let host = TestTask::new(&job, &checkpoint.tasks, index, parallelism)?;
            let Task { operator, host } =
                self.tasks.push_mut(Task { operator: (self.make)(), host });
            host.run(operator.open(&host.context, &host.saved)).await?;
        }
        Ok(())
    }

    /// Each task's operator, in order, for a look at its fields or its load.
    pub fn operators(&self) -> impl Iterator<Item = &O> {
        self.tasks.iter().map(|task| &task.operator)
    }

    /// Each task's context, in order. Every task has metrics of its own, under the name `test`.
    pub fn contexts(&self) -> impl Iterator<Item = &TaskContext> {
        self.tasks.iter().map(|task| &task.host.context)
    }

    /// The faults behind [`TaskContext::fail_point`].
    pub fn fail_points(&self) -> &FailPoints {
        &self.faults
    }

    /// Runs `step` on all tasks at once, since they may share a limit such as a fetcher's.
    async fn each<'a, Step>(
        &'a mut self,
        mut step: impl FnMut(&'a mut O) -> Step,
    ) -> Result<Vec<O::Out>, JobError>
    where
        Step: Future<Output = Output<O>>,
    {
        let steps = self.tasks.iter_mut().map(|Task { operator, host }| host.run(step(operator)));
        Ok(try_join_all(steps).await?.into_iter().flatten().collect())
    }
}

struct Task<O> {
    operator: O,
    host: TestTask,
}

impl<O> Drop for Task<O> {
    fn drop(&mut self) {
        // This ends the operator's background work.
        self.host.context.token().cancel();
    }
}

type Output<O> = Result<Vec<<O as Operator>::Out>, TaskError>;

async fn feed<O: Operator>(operator: &mut O, batch: Vec<O::In>) -> Output<O> {
    let mut out = if batch.is_empty() { Vec::new() } else { operator.process(batch).await? };
    out.extend(advance_while_ready(operator).await?);
    Ok(out)
}

async fn pass<O: Operator>(operator: &mut O, watermark: Watermark) -> Output<O> {
    let mut out = operator.on_watermark(watermark).await?;
    out.extend(advance_while_ready(operator).await?);
    Ok(out)
}

async fn advance_while_ready<O: Operator>(operator: &mut O) -> Output<O> {
    let mut out = Vec::new();
    // Without `unconstrained`, Tokio may report a wait that is over as pending, to be fair to others.
    while unconstrained(operator.ready()).now_or_never().is_some() {
        out.extend(operator.advance().await?);
    }
    Ok(out)
}

async fn settle<O: Operator>(operator: &mut O) -> Output<O> {
    let mut out = Vec::new();
    while operator.load() != Load::Idle {
        operator.ready().await;
        out.extend(operator.advance().await?);
    }
    Ok(out)
}

async fn finish<O: Operator>(operator: &mut O) -> Output<O> {
    operator.end_of_input();
    let mut out = settle(operator).await?;
    out.extend(operator.finish().await?);
    Ok(out)
}
