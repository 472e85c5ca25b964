//! The operator that fetches rows and emits them as samples.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use blobflow_columns::batch::SavedRows;
use blobflow_columns::column::as_schema;
use blobflow_columns::pending::{PendingRows, RowId};
use blobflow_fetch::{Backlog, Event, FetchedRow, QueueSettings, Row, RowQueue};
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::plan::Plan;
use blobflow_shards::Sample;

/// Fetched rows gather for this long, so that one batch of samples serves many.
const LINGER: Duration = Duration::from_millis(5);
/// A batch of samples ends at either limit, which keeps a barrier from waiting long behind it.
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ROWS: usize = 1024;
/// After this many rows, finished rows are freed from the batches that slow rows keep alive.
const COMPACT_EVERY: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
enum Stored {
    V1(SavedRows),
}

/// A row stays in `pending`, and so in each checkpoint, until its sample is emitted.
pub(super) struct FetchSamples {
    plan: Arc<Plan>,
    running: Option<Running>,
    pending: PendingRows,
    /// An event that `ready` has received, and the time at which to act on it.
    first: Option<(Event<RowId>, Instant)>,
    emitted_since_compaction: usize,
    input_ended: bool,
}

struct Running {
    context: TaskContext,
    queue: RowQueue<RowId>,
    events: mpsc::UnboundedReceiver<Event<RowId>>,
    backlog: Arc<Backlog>,
}

impl FetchSamples {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            running: None,
            pending: PendingRows::default(),
            first: None,
            emitted_since_compaction: 0,
            input_ended: false,
        }
    }

    fn start_rows(&mut self) {
        self.running.iter_mut().for_each(|it| it.queue.start_rows(self.input_ended));
    }
}

#[async_trait]
impl Operator for FetchSamples {
    type In = RecordBatch;
    type Out = Sample;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let (fetcher, tasks) = (&self.plan.fetched.fetcher, context.parallelism());
        let backlog = Backlog::new(fetcher.memory() / 8 / tasks as u64);
        let rows = (fetcher.look_ahead() / tasks).max(fetcher.concurrency());
        let settings = QueueSettings {
            backlog: Some(backlog.clone()),
            ..self.plan.fetched.queue_with_room_for(rows)
        };
        let (session, (report, events)) =
            (self.plan.fetched.session(context), mpsc::unbounded_channel());
        // Nobody listens once the task has ended.
        let queue = RowQueue::new(session, settings, move |event| drop(report.send(event)))?;
        self.running = Some(Running { context: context.clone(), queue, events, backlog });
        for Stored::V1(rows) in saved.share()? {
            let batches = rows.decode()?;
            let count = batches.iter().map(|batch| batch.num_rows() as u64).sum();
            context.counter("restored.rows").gauge().add(count);
            // The run that saved them may have come before the folder had a record.
            self.plan.fetched.judge_hosts(&batches, context).await?;
            self.process(batches).await?;
        }
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<Sample>, TaskError> {
        let running = self.running.as_mut().ok_or(TaskError::Cancelled)?;
        for batch in batches {
            let batch = as_schema(&self.plan.working, batch)?;
            let values = self.plan.fetched.elements(&batch)?;
            let keys = batch.column(batch.num_columns() - 1).as_string::<i32>().clone();
            let rows =
                self.pending.add(batch).zip(values).zip(&keys).map(|((ticket, values), key)| {
                    // Of the rows with one key, the first in the input is to get the sample.
                    let key =
                        key.filter(|_| self.plan.keys_may_repeat).map(|key| key.as_bytes().into());
                    Row { ticket, values, key }
                });
            running.queue.push(&(), rows);
        }
        self.start_rows();
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V1(self.pending.save()?))?)
    }

    fn load(&self) -> Load {
        self.running.as_ref().map_or(Load::Idle, |running| running.queue.load())
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_rows();
    }

    async fn ready(&mut self) {
        let Some(Running { events, backlog, .. }) = &mut self.running else {
            return std::future::pending().await;
        };
        if self.first.is_none() {
            self.first = events.recv().await.map(|event| (event, Instant::now() + LINGER));
        }
        if let Some((_, due)) = &self.first
            && backlog.is_small()
            && events.len() < BATCH_ROWS
        {
            tokio::time::sleep_until(*due).await;
        }
    }

    async fn advance(&mut self) -> Result<Vec<Sample>, TaskError> {
        let running = self.running.as_mut().ok_or(TaskError::Cancelled)?;
        let (mut ids, mut bodies, mut size) = (Vec::new(), Vec::new(), 0);
        while size < BATCH_BYTES
            && ids.len() < BATCH_ROWS
            && let Some(event) =
                self.first.take().map(|it| it.0).or_else(|| running.events.try_recv().ok())
        {
            if let Event::Fetched(FetchedRow { ticket, values, bytes, .. }) = event {
                ids.push(ticket);
                bodies.push(values);
                size += bytes;
            }
        }
        running.queue.finish(ids.len());
        running.queue.start_rows(self.input_ended);
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let (rows, plan, backlog) =
            (self.pending.gather(&ids)?, self.plan.clone(), running.backlog.clone());
        self.emitted_since_compaction += ids.len();
        self.pending.remove(ids);
        if self.emitted_since_compaction >= COMPACT_EVERY {
            self.emitted_since_compaction = 0;
            self.pending.compact()?;
        }
        running.context.blocking(move || plan.samples(&rows, bodies, &backlog)).await?
    }
}
