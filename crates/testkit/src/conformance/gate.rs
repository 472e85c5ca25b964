//! An operator behind the source that lets a trial decide when batches pass.

use std::marker::PhantomData;

use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

pub(super) const BETWEEN_CHECKPOINTS: &str = "between checkpoints";
pub(super) const AT_BARRIER: &str = "the barrier";

/// How many batches have passed the gates of a trial, and how many may.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    pub passed: u64,
    pub allowed: u64,
}

pub(super) struct Gate<T> {
    flow: watch::Sender<Flow>,
    context: Option<TaskContext>,
    /// A copy that changes only within the operator's methods, as [`Operator::load`] demands.
    is_open: bool,
    records: PhantomData<fn(T)>,
}

impl<T> Gate<T> {
    pub(super) fn new(flow: watch::Sender<Flow>) -> Self {
        Self { flow, context: None, is_open: false, records: PhantomData }
    }

    fn reach(&self, point: &str) -> std::io::Result<()> {
        self.context.iter().try_for_each(|context| context.fail_point(point))
    }
}

impl Flow {
    pub(super) fn is_open(&self) -> bool {
        self.passed < self.allowed
    }
}

#[async_trait]
impl<T: Send + 'static> Operator for Gate<T> {
    type In = T;
    type Out = T;

    async fn open(&mut self, context: &TaskContext, _: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        Ok(())
    }

    async fn process(&mut self, records: Vec<T>) -> Result<Vec<T>, TaskError> {
        let reached = self.reach(BETWEEN_CHECKPOINTS);
        self.flow.send_modify(|flow| flow.passed += 1);
        self.is_open = self.flow.borrow().is_open();
        Ok(reached.map(|()| records)?)
    }

    fn save(&mut self, _: &mut Snapshot) -> Result<(), TaskError> {
        Ok(self.reach(AT_BARRIER)?)
    }

    fn load(&self) -> Load {
        if self.is_open { Load::Idle } else { Load::Full }
    }

    async fn ready(&mut self) {
        let was_open = self.is_open;
        // The wait cannot fail, because this gate holds a sender.
        drop(self.flow.subscribe().wait_for(|flow| flow.is_open() != was_open).await);
        self.is_open = !was_open;
    }
}
