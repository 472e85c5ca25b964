//! Fetches the NULL elements again, and writes a patch for each group.
//!
//! A BLOB file holds its rows in order, so bodies stay staged until all of the group's fetches have
//! ended or a checkpoint comes. A group therefore gets at most one patch in a commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use blobflow_blob::BlobValue;
use blobflow_fetch::{Event, FetchedRow, Row, RowQueue};
use blobflow_operators::sink::Patcher;
use blobflow_runtime::{Load, SinkWriter, Snapshot, TaskContext, TaskError, async_trait, lock};
use blobflow_table::Permit;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::columns::RetryPlan;
use super::groups::{Cell, Origin, Slot, Work};
use super::patches::{Answer, OpenGroup, Patched};
use super::sealed::{Handover, Sealed, Totals};

const PATCHES_AT_ONCE: usize = 8;

/// A cell that is being fetched. Its wanted slots are `None`.
struct Ticket {
    group: u64,
    origin: Origin,
    slots: BlobValue<Option<Slot>>,
}

pub(super) struct RetryWriter {
    plan: Arc<RetryPlan>,
    patcher: Arc<Patcher>,
    permit: Permit,
    context: TaskContext,
    queue: RowQueue<Ticket>,
    events: mpsc::UnboundedReceiver<Event<Ticket>>,
    received: Vec<Event<Ticket>>,
    /// The unfinished groups, numbered in order of arrival.
    open: BTreeMap<u64, OpenGroup>,
    arrived: u64,
    input_ended: bool,
    patches: Vec<Patched>,
    handover: Handover,
    totals: Totals,
}

impl RetryWriter {
    pub(super) fn new(
        plan: Arc<RetryPlan>,
        file_tag: &str,
        permit: Permit,
        handover: Handover,
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let (report, events) = mpsc::unbounded_channel();
        let session = plan.fetched.session(context);
        let settings = plan.fetched.queue_with_room_for(plan.fetched.fetcher.look_ahead());
        Ok(Self {
            patcher: Patcher::new(plan.scan.address(), &plan.table, file_tag, context),
            // The send fails only after the task has ended.
            queue: RowQueue::new(session, settings, move |event| drop(report.send(event)))?,
            context: context.clone(),
            plan,
            permit,
            events,
            received: Vec::new(),
            open: BTreeMap::new(),
            arrived: 0,
            input_ended: false,
            patches: Vec::new(),
            handover,
            totals: Totals::default(),
        })
    }

    fn start_fetches(&mut self) {
        self.queue.start_rows(self.input_ended);
    }

    fn take_answers(&mut self) {
        self.received.extend(std::iter::from_fn(|| self.events.try_recv().ok()));
        let written = self.context.counter("written.rows");
        for event in self.received.drain(..) {
            let Event::Fetched(FetchedRow { ticket, values, .. }) = event else { continue };
            let mut bodies = Vec::new();
            values.into_iter().for_each(|value| drop(value.map(|body| bodies.push(body))));
            let answer = Answer::new(ticket.origin, ticket.slots, bodies);
            self.queue.finish(1);
            written.add(1);
            self.totals.add(answer.value.iter().flat_map(BlobValue::elements), &answer.failed);
            if let Some(open) = self.open.get_mut(&ticket.group) {
                open.unanswered -= 1;
                open.answers.push(answer);
            }
        }
        self.start_fetches();
    }

    async fn write_patches(&mut self, unfinished_too: bool) -> Result<(), TaskError> {
        let is_due = |open: &&mut OpenGroup| {
            !open.answers.is_empty() && (unfinished_too || open.unanswered == 0)
        };
        let due = self.open.values_mut().filter(is_due);
        let work: Vec<_> = due.map(|open| open.patch(&self.plan, &self.patcher)).collect();
        let patches =
            stream::iter(work).buffer_unordered(PATCHES_AT_ONCE).try_collect::<Vec<_>>().await;
        if matches!(patches, Err(TaskError::Failed(_))) {
            self.permit.confirm(self.plan.scan.address()).await?;
        }
        self.patches.extend(patches?);
        self.open.retain(|_, open| open.unanswered > 0);
        self.start_fetches();
        Ok(())
    }
}

fn to_fetch(group: u64, Cell { origin, slots }: Cell) -> Row<Ticket> {
    let mut values = Vec::new();
    let slots = slots.map(|slot| match slot {
        Slot::Wanted(element) => {
            values.push(BlobValue::Scalar(element));
            None
        }
        settled => Some(settled),
    });
    Row { ticket: Ticket { group, origin, slots }, values, key: None }
}

#[async_trait]
impl SinkWriter for RetryWriter {
    type In = Work;
    type Sealed = Sealed;

    async fn write(&mut self, work: Vec<Work>) -> Result<(), TaskError> {
        for (group, cells) in work {
            self.arrived += 1;
            self.open.insert(self.arrived, OpenGroup::new(group, cells.len()));
            self.queue.push(&(), cells.into_iter().map(|cell| to_fetch(self.arrived, cell)));
        }
        self.start_fetches();
        Ok(())
    }

    /// Unanswered cells need no saving, since the next run finds them in the table.
    async fn seal(&mut self, _: &mut Snapshot) -> Result<Vec<Sealed>, TaskError> {
        self.take_answers();
        self.write_patches(true).await?;
        let patched_after =
            (!self.patches.is_empty()).then(|| self.plan.snapshot.load(Ordering::Acquire));
        let keep = |Patched { group, files, cells }: Patched| Patched {
            group,
            files: files.keep(),
            cells,
        };
        lock(&self.handover)
            .extend(patched_after.map(|_| self.patches.drain(..).map(keep).collect()));
        Ok(vec![Sealed::V2 { patched_after, totals: std::mem::take(&mut self.totals) }])
    }

    fn load(&self) -> Load {
        self.queue.load()
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_fetches();
    }

    async fn ready(&mut self) {
        if self.received.is_empty() {
            self.received.extend(self.events.recv().await);
        }
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        self.take_answers();
        self.write_patches(false).await
    }
}
