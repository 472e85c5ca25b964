//! The queue, fetches and appender of one kind of target in one task.

use std::collections::{HashMap, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use blobflow_runtime::{Load, TaskError};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::appender::{Appender, Order, Report, Ticket, WrittenRow};
use super::crew::Crew;
use super::fetching::{Backlog, RowFetcher, StartedRow, Turn};
use super::segment::{ClosedFile, FileRules};
use crate::blob::{BlobValue, Layout};
use crate::fetch::Holding;
use crate::fetch::rows::{Element, remote_elements};
use crate::sink::Staging;
use crate::sink::committer::Destination;
use crate::sink::plan::{BlobColumn, Plan};
use crate::sink::routing::lifecycle::Target;
use crate::sink::routing::partition::Partition;

/// The historical target gets one in this many slots and bytes of memory.
const HISTORICAL_SHARE: usize = 4;

pub(super) struct QueuedRow {
    pub ticket: Ticket,
    pub values: Vec<BlobValue<Element>>,
    pub key: Option<Box<[u8]>>,
}

/// A closed segment, whose Parquet file is still to be written.
pub(super) struct ClosedSegment {
    pub target: Target,
    pub partition: Arc<Partition>,
    pub rows: Vec<WrittenRow>,
    pub files: Vec<Vec<ClosedFile>>,
}

pub(super) struct Lane {
    pub target: Target,
    pub reports: UnboundedReceiver<Report>,
    fetcher: Arc<RowFetcher>,
    pub holding: Arc<Holding>,
    crew: Crew,
    direct: bool,
    most_started: usize,
    most_rows: usize,
    /// Each partition's rows start together, so that they share files.
    queues: HashMap<Arc<Partition>, VecDeque<QueuedRow>>,
    rotation: VecDeque<Arc<Partition>>,
    current: VecDeque<QueuedRow>,
    /// Queued or started.
    rows: usize,
    started: usize,
    last_of_key: HashMap<Box<[u8]>, oneshot::Receiver<()>>,
    segments: HashMap<Arc<Partition>, Vec<WrittenRow>>,
    /// Orders to close that are not answered yet.
    closings: usize,
}

impl Lane {
    pub(super) fn start(
        target: Target,
        destination: &Arc<Destination>,
        plan: &Arc<Plan>,
        rules: &Arc<FileRules>,
    ) -> Result<Self, TaskError> {
        let (context, settings, fetcher) =
            (rules.context.clone(), &destination.settings, &plan.fetcher);
        let (tasks, slots) = (context.parallelism(), fetcher.concurrency());
        let (mut session, mut memory) = (fetcher.session(&context, plan.policy), fetcher.memory());
        let mut most_started = (fetcher.look_ahead() / tasks).max(slots);
        let mut most_rows = most_started;
        if let (Target::Historical, Some(retention)) = (target, &settings.retention) {
            memory /= (HISTORICAL_SHARE * tasks) as u64;
            session = session.within(memory);
            most_started = (slots / HISTORICAL_SHARE / tasks).max(1);
            most_rows = retention.queue_rows.div_ceil(tasks);
        } else {
            memory /= tasks as u64;
        }
        let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
        let is_one_record =
            |column: &BlobColumn| rules.packs || column.reader.layout() == Layout::Scalar;
        if plan.blobs.iter().all(is_one_record)
            && device(context.spill_dir()) == device(settings.table.location().as_ref())
        {
            session.expect_adoption();
        }
        let direct = settings.staging == Staging::Direct;

        let ((appender, orders), (report, reports)) =
            (crossbeam_channel::unbounded(), mpsc::unbounded_channel());
        let backlog = Backlog::new(memory / 8);
        let thread = Appender::new(
            destination.clone(),
            plan.clone(),
            rules.clone(),
            backlog.clone(),
            report.clone(),
        );
        let task = context.clone();
        context.spawn(async move { task.blocking(move || thread.run(&orders, !direct)).await? });

        // The lane is gone only if the task has ended.
        let holding = session.hold_in_outages(move || drop(report.send(Report::MadeRoom)));
        let fetcher =
            Arc::new(RowFetcher { session, backlog, appender, wants_sha256: plan.wants_sha256 });
        Ok(Self {
            target,
            reports,
            holding,
            crew: Crew::start(&context, &fetcher)?,
            fetcher,
            direct,
            most_started: if direct { 1 } else { most_started },
            most_rows,
            queues: HashMap::new(),
            rotation: VecDeque::new(),
            current: VecDeque::new(),
            rows: 0,
            started: 0,
            last_of_key: HashMap::new(),
            segments: HashMap::new(),
            closings: 0,
        })
    }

    pub(super) fn load(&self) -> Load {
        Load::of(self.rows, self.most_rows + self.holding.held())
    }

    pub(super) fn enqueue(
        &mut self,
        partition: &Arc<Partition>,
        rows: impl Iterator<Item = QueuedRow>,
    ) {
        let queue = self.queues.entry(partition.clone()).or_insert_with(|| {
            self.rotation.push_back(partition.clone());
            VecDeque::new()
        });
        let before = queue.len();
        queue.extend(rows);
        self.rows += queue.len() - before;
        if !self.direct {
            self.holding
                .expect(queue.range(before..).map(|row| remote_elements(&row.values)).sum());
        }
    }

    pub(super) fn start_rows(&mut self) {
        while self.started < self.most_started + self.holding.held()
            && let Some(QueuedRow { ticket, values, key }) = self.next_row()
        {
            self.started += 1;
            if self.direct {
                self.crew.stream(ticket, values);
            } else {
                let turn = key.map(|key| self.take_turn(key));
                self.crew.stage(StartedRow { ticket, values, turn });
            }
        }
    }

    fn next_row(&mut self) -> Option<QueuedRow> {
        while self.current.is_empty() {
            self.current = self.queues.remove(&self.rotation.pop_front()?)?;
        }
        self.current.pop_front()
    }

    /// A key's rows are fetched at once and appended in order.
    fn take_turn(&mut self, key: Box<[u8]>) -> Turn {
        if self.last_of_key.len() > 2 * self.most_started {
            self.last_of_key.retain(|_, last| last.try_recv() == Err(TryRecvError::Empty));
        }
        let (done, finished) = oneshot::channel();
        Turn { after: self.last_of_key.insert(key, finished), done }
    }

    pub(super) fn note_appended(&mut self, rows: Vec<WrittenRow>) {
        self.started -= rows.len();
        self.rows -= rows.len();
        for row in rows {
            match self.segments.get_mut(&row.ticket.partition) {
                Some(segment) => segment.push(row),
                None => drop(self.segments.insert(row.ticket.partition.clone(), vec![row])),
            }
        }
    }

    pub(super) fn note_closed(
        &mut self,
        partition: Arc<Partition>,
        files: Vec<Vec<ClosedFile>>,
    ) -> ClosedSegment {
        let rows = self.segments.remove(&partition).unwrap_or_default();
        ClosedSegment { target: self.target, partition, rows, files }
    }

    pub(super) fn note_all_closed(&mut self) {
        self.closings -= 1;
    }

    pub(super) fn close_all(&mut self) {
        self.closings += 1;
        // An appender that is gone reports its own failure.
        let _ = self.fetcher.appender.send(Order::CloseAll);
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closings > 0
    }

    /// Whether the appender is in the middle of a body, for which a barrier must not wait.
    pub(super) fn is_streaming(&self) -> bool {
        self.direct && self.started > 0
    }
}
