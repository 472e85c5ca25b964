//! A source, a router and an operator for tests.

use std::ops::Range;

use blobflow_runtime::{Operator, Route, Saved, Source, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

use super::Points;

pub const BATCH: u64 = 10;

pub struct Numbers {
    range: Range<u64>,
    produced: u64,
    allowance: watch::Receiver<u64>,
    points: Points,
}

impl Numbers {
    pub fn new(range: Range<u64>, allowance: watch::Receiver<u64>, points: Points) -> Self {
        Self { range, produced: 0, allowance, points }
    }
}

#[async_trait]
impl Source for Numbers {
    type Item = u64;
    type Position = u64;

    async fn open(&mut self, _: &TaskContext, position: Option<u64>) -> Result<(), TaskError> {
        self.produced = position.unwrap_or(0);
        self.points.reach("source.open")
    }

    async fn next(&mut self) -> Result<Option<Vec<u64>>, TaskError> {
        let (produced, first) = (self.produced, self.range.start + self.produced);
        if first >= self.range.end {
            return Ok(None);
        }
        let allowed = *self.allowance.wait_for(|allowed| *allowed > produced).await?;
        self.points.reach("source.next")?;
        let count = BATCH.min(allowed - produced).min(self.range.end - first);
        self.produced += count;
        Ok(Some((first..first + count).collect()))
    }

    fn position(&self) -> u64 {
        self.produced
    }
}

/// Sends a number to the task that its remainder names.
#[derive(Clone, Default)]
pub struct Deal(pub Option<Points>);

impl Route<u64> for Deal {
    fn route(&mut self, _: usize, records: Vec<u64>, to: &mut [Vec<u64>]) -> Result<(), TaskError> {
        self.0.iter().try_for_each(|points| points.reach("router"))?;
        records.into_iter().for_each(|n| to[n as usize % to.len()].push(n));
        Ok(())
    }
}

/// Passes records on, after it has called a function with its context.
pub struct Probe<F> {
    on_batch: F,
    context: Option<TaskContext>,
}

impl<F, Work> Probe<F>
where
    F: Fn(TaskContext) -> Work + Clone + Send + Sync,
    Work: Future<Output = Result<(), TaskError>>,
{
    pub fn calling(on_batch: F) -> impl Fn() -> Self + Send + Sync {
        move || Self { on_batch: on_batch.clone(), context: None }
    }
}

#[async_trait]
impl<F, Work> Operator for Probe<F>
where
    F: Fn(TaskContext) -> Work + Send + 'static,
    Work: Future<Output = Result<(), TaskError>> + Send,
{
    type In = u64;
    type Out = u64;

    async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        Ok(())
    }

    async fn process(&mut self, records: Vec<u64>) -> Result<Vec<u64>, TaskError> {
        (self.on_batch)(self.context.clone().unwrap()).await?;
        Ok(records)
    }
}
