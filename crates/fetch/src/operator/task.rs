//! One task that fetches rows in the middle of a pipeline, and hands them on with their bodies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::SchemaRef;
use blobflow_blob::BlobValue;
use blobflow_columns::batch::SavedRows;
use blobflow_columns::column::as_schema;
use blobflow_columns::pending::{PendingRows, RowId};
use blobflow_runtime::{
    HeldWatermarks, Load, Operator, Saved, Snapshot, TaskContext, TaskError, Watermark, async_trait,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::fetched::FetchedColumns;
use crate::queue::{Body, Event, FetchedRow, QueueSettings, Row, RowQueue, Session};

/// While the backlog is small, fetched rows gather for this long, so that one batch serves many.
const LINGER: Duration = Duration::from_millis(5);
/// A batch ends at either limit, which keeps a barrier from waiting long behind it.
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ROWS: usize = 1024;
/// The memory, over all tasks, for rows that wait. Only rows that hold their bodies come near it.
const ROW_MEMORY: u64 = 48 << 20;
/// After this many rows, finished rows are freed from the batches that slow rows keep alive.
const COMPACT_EVERY: u64 = 1 << 16;

/// What a [`FetchTask`] fetches, and what it makes of the bodies.
pub trait FetchPlan: Send + Sync + 'static {
    /// What the task emits.
    type Out: Send + 'static;
    /// Whether a node in front has judged the rows' hosts, before they were dealt to tasks.
    const IS_JUDGED: bool;

    /// The columns of the rows, and the BLOB columns that are fetched for them.
    fn columns(&self) -> (&SchemaRef, &FetchedColumns);

    /// The queue of one of `tasks` tasks.
    fn queue(&self, tasks: usize) -> QueueSettings;

    /// Rows with the same key leave in their order of arrival.
    fn keys<'a>(&self, _rows: &'a RecordBatch) -> Option<&'a StringArray> {
        None
    }

    /// Joins rows with their bodies, by row and then by column. It may block.
    fn join(
        &self,
        rows: &RecordBatch,
        bodies: Vec<Vec<BlobValue<Body>>>,
        backlog: Option<&Arc<Backlog>>,
    ) -> Result<Vec<Self::Out>, TaskError>;
}

#[derive(Serialize, Deserialize)]
enum Stored {
    V1(SavedRows),
}

type MakePlan<P> = dyn Fn(&SchemaRef) -> Result<Arc<P>, TaskError> + Send;

/// The operator that fetches. A row is saved in each checkpoint until it has been emitted.
pub struct FetchTask<P> {
    make_plan: Box<MakePlan<P>>,
    keeps_order: bool,
    context: Option<TaskContext>,
    running: Option<Running<P>>,
    pending: PendingRows,
    /// Rows that wait to be emitted.
    fetched: BTreeMap<RowId, FetchedRow<RowId>>,
    /// When the first of those has lingered enough.
    due: Instant,
    emitted: u64,
    watermarks: HeldWatermarks,
    input_ended: bool,
}

struct Running<P> {
    plan: Arc<P>,
    queue: RowQueue<RowId>,
    events: Events,
    backlog: Option<Arc<Backlog>>,
}

type Events = mpsc::UnboundedReceiver<Event<RowId>>;

/// It is not generic, so the fetch loop is compiled once, and with this crate's optimisation.
fn start_queue(
    session: Session,
    settings: QueueSettings,
) -> Result<(RowQueue<RowId>, Events), TaskError> {
    let (report, events) = mpsc::unbounded_channel();
    // Nobody listens once the task has ended.
    Ok((RowQueue::new(session, settings, move |event| drop(report.send(event)))?, events))
}

impl<P: FetchPlan> FetchTask<P> {
    /// `make_plan` gets the first rows' columns. A task that keeps their order must have no backlog,
    /// which the rows behind a slow one would fill.
    pub fn new(
        keeps_order: bool,
        make_plan: impl Fn(&SchemaRef) -> Result<Arc<P>, TaskError> + Send + 'static,
    ) -> Self {
        let (context, running, pending, fetched, emitted, input_ended) = Default::default();
        let (make_plan, due) = (Box::new(make_plan), Instant::now());
        Self {
            make_plan,
            keeps_order,
            context,
            running,
            pending,
            fetched,
            due,
            emitted,
            watermarks: HeldWatermarks::default(),
            input_ended,
        }
    }

    async fn take(&mut self, batches: Vec<RecordBatch>, is_judged: bool) -> Result<(), TaskError> {
        let context = self.context.as_ref().ok_or(TaskError::Cancelled)?;
        let Running { plan, queue, .. } = match (&mut self.running, batches.first()) {
            (_, None) => return Ok(()),
            (Some(running), _) => running,
            (empty, Some(first)) => {
                let plan = (self.make_plan)(first.schema_ref())?;
                let settings = plan.queue(context.parallelism());
                let backlog = settings.backlog.clone();
                let (queue, events) = start_queue(plan.columns().1.session(context), settings)?;
                empty.insert(Running { plan, queue, events, backlog })
            }
        };
        let (schema, columns) = plan.columns();
        if !is_judged {
            columns.judge_hosts(&batches, context).await?;
        }
        for batch in batches {
            let batch = as_schema(schema, batch)?;
            let (values, keys) = (columns.elements(&batch)?, plan.keys(&batch).cloned());
            let mut keys = keys.iter().flatten().map(|key| key.map(|it| it.as_bytes().into()));
            let rows = self.pending.add(batch).zip(values);
            queue.push(
                &(),
                rows.map(|(ticket, values)| Row { ticket, values, key: keys.next().flatten() }),
            );
        }
        self.start_rows();
        Ok(())
    }

    fn is_too_heavy(&self) -> bool {
        let tasks = self.context.as_ref().map_or(1, TaskContext::parallelism);
        self.pending.weight() > ROW_MEMORY / tasks.min(8) as u64
    }

    fn start_rows(&mut self) {
        let is_cut_off = self.input_ended || self.is_too_heavy();
        self.running.iter_mut().for_each(|running| running.queue.start_rows(is_cut_off));
    }

    fn note(&mut self, event: Event<RowId>) {
        if let Event::Fetched(row) = event {
            self.fetched.insert(row.ticket, row);
        }
    }

    fn can_emit(&self) -> bool {
        self.fetched.keys().next().is_some_and(|id| !self.keeps_order || *id == self.emitted)
    }
}

#[async_trait]
impl<P: FetchPlan> Operator for FetchTask<P> {
    type In = RecordBatch;
    type Out = P::Out;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.context = Some(context.clone());
        for Stored::V1(rows) in saved.share()? {
            let batches = rows.decode()?;
            let count = batches.iter().map(|batch| batch.num_rows() as u64).sum();
            context.counter("restored.rows").gauge().add(count);
            // The run that saved them may have come before the dataset had a record.
            self.take(batches, false).await?;
        }
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<P::Out>, TaskError> {
        self.take(batches, P::IS_JUDGED).await.map(|()| Vec::new())
    }

    fn watermark(&mut self, input: Watermark) -> Option<Watermark> {
        self.watermarks.pass(input, self.pending.span())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        // Save nothing when idle, so that the next run may leave this node out.
        if self.load() != Load::Idle {
            snapshot.put(&Stored::V1(self.pending.save()?))?;
        }
        Ok(())
    }

    fn load(&self) -> Load {
        let queue = self.running.as_ref().map_or(Load::Idle, |running| running.queue.load());
        if self.is_too_heavy() { Load::Full } else { queue }
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_rows();
    }

    async fn ready(&mut self) {
        let can_emit = self.can_emit();
        let Some(running) = &mut self.running else { return std::future::pending().await };
        if !can_emit && let Some(event) = running.events.recv().await {
            self.note(event);
            self.due = Instant::now() + LINGER;
        }
        // An event that left nothing to emit must reach `advance`, so nothing may be awaited then.
        if let (true, Some(Running { events, backlog: Some(backlog), .. })) =
            (self.can_emit(), &self.running)
            && backlog.is_small()
            && self.fetched.len() + events.len() < BATCH_ROWS
        {
            tokio::time::sleep_until(self.due).await;
        }
    }

    async fn advance(&mut self) -> Result<Vec<P::Out>, TaskError> {
        while let Some(Ok(event)) = self.running.as_mut().map(|it| it.events.try_recv()) {
            self.note(event);
        }
        let (mut ids, mut bodies, mut size, before) = (Vec::new(), Vec::new(), 0, self.emitted);
        while size < BATCH_BYTES
            && ids.len() < BATCH_ROWS
            && self.can_emit()
            && let Some((id, FetchedRow { values, bytes, .. })) = self.fetched.pop_first()
        {
            ids.push(id);
            bodies.push(values);
            size += bytes;
            self.emitted += 1;
        }
        let (Some(running), Some(context)) = (&mut self.running, self.context.clone()) else {
            return Ok(Vec::new());
        };
        running.queue.finish(ids.len());
        let (plan, backlog) = (running.plan.clone(), running.backlog.clone());
        let rows = (!ids.is_empty()).then(|| self.pending.gather(&ids)).transpose()?;
        self.pending.remove(ids);
        self.start_rows();
        let Some(rows) = rows else { return Ok(Vec::new()) };
        if self.emitted / COMPACT_EVERY > before / COMPACT_EVERY {
            self.pending.compact()?;
        }
        context.blocking(move || plan.join(&rows, bodies, backlog.as_ref())).await?
    }
}
