//! The router in front of the sink, which holds a freezing partition's rows until it retires.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow_array::RecordBatch;
use blobflow_columns::backlog::{Backlog, SavedBatch};
use blobflow_columns::batch::SavedRows;
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use tokio::sync::watch;

use super::dispatch::{Dispatcher, RoutedBatch};
use super::sequence::Sequences;
use crate::sink::destination::Destination;
use crate::sink::destination::lifecycle::RouteTable;

pub(crate) struct RouteOperator {
    destination: Arc<Destination>,
    routes: watch::Receiver<Arc<RouteTable>>,
    tasks: usize,
    context: Option<TaskContext>,
    dispatcher: Option<Dispatcher>,
    sequences: Sequences,
    /// The rows of freezing partitions, in order of arrival within each.
    held: Vec<RecordBatch>,
    /// Set while restored rows have not been routed under this run's route table.
    must_retry_held: bool,
    input_ended: bool,
    /// Whether it counts among the destination's blocked routers.
    is_blocked: bool,
}

impl RouteOperator {
    pub(crate) fn new(destination: &Arc<Destination>, tasks: usize) -> Self {
        Self {
            destination: destination.clone(),
            routes: destination.routes.subscribe(),
            tasks,
            context: None,
            dispatcher: None,
            sequences: Sequences::default(),
            held: Vec::new(),
            must_retry_held: false,
            input_ended: false,
            is_blocked: false,
        }
    }

    fn set_blocked(&mut self, is_blocked: bool) {
        let count = &self.destination.blocked_routers;
        match (std::mem::replace(&mut self.is_blocked, is_blocked), is_blocked) {
            (false, true) => _ = count.fetch_add(1, Ordering::AcqRel),
            (true, false) => _ = count.fetch_sub(1, Ordering::AcqRel),
            _ => {}
        }
    }
}

impl Drop for RouteOperator {
    fn drop(&mut self) {
        self.set_blocked(false);
    }
}

#[async_trait]
impl Operator for RouteOperator {
    type In = RecordBatch;
    type Out = RoutedBatch;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        for batch in Backlog::restore(saved.share()?)? {
            self.held.push(self.destination.plan(batch.schema_ref()).await?.conform(&batch)?);
        }
        self.destination.judge_hosts(&self.held, context).await?;
        self.must_retry_held = !self.held.is_empty();
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RoutedBatch>, TaskError> {
        let context = self.context.as_ref().ok_or(TaskError::Cancelled)?;
        self.destination.judge_shares(&batches, context).await?;
        let dispatcher = match (&mut self.dispatcher, self.held.first().or(batches.first())) {
            (Some(dispatcher), _) => dispatcher,
            (None, None) => return Ok(Vec::new()),
            (empty, Some(first)) => {
                let plan = self.destination.plan(first.schema_ref()).await?.clone();
                let own_task = (context.parallelism() == self.tasks).then(|| context.index());
                empty.insert(Dispatcher::new(&self.destination, plan, self.tasks, own_task)?)
            }
        };
        // The coordinator publishes a freeze before its barrier starts, so no row after the barrier
        // is routed without it.
        let is_new = dispatcher.adopt(self.routes.borrow_and_update().clone());
        let retry = std::mem::take(&mut self.must_retry_held) || is_new;
        let earlier = if retry { std::mem::take(&mut self.held) } else { Vec::new() };
        let mut routed_batches = Vec::new();
        for batch in earlier.iter().chain(&batches) {
            routed_batches.extend(dispatcher.dispatch(batch, Some(&mut self.held))?);
        }
        for routed in &mut routed_batches {
            routed.sender = context.index();
            routed.slices.iter_mut().for_each(|slice| self.sequences.stamp(routed.task, slice));
        }
        Ok(routed_batches)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.set_blocked(self.load() == Load::Full || (self.input_ended && !self.held.is_empty()));
        self.sequences = Sequences::default();
        if !self.held.is_empty() {
            snapshot.put(&SavedBatch::V1(SavedRows::encode(&self.held)?))?;
        }
        Ok(())
    }

    fn load(&self) -> Load {
        let limit = self.destination.settings.retention.as_ref().map_or(1, |it| it.queue_rows);
        Load::of(self.held.iter().map(RecordBatch::num_rows).sum(), limit)
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
    }

    async fn ready(&mut self) {
        if !self.must_retry_held {
            // The sender lives in `self.destination`, so this cannot fail.
            let _ = self.routes.changed().await;
        }
    }

    async fn advance(&mut self) -> Result<Vec<RoutedBatch>, TaskError> {
        self.process(Vec::new()).await
    }
}
