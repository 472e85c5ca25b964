//! A task's row queue and appender thread for one target: the live partitions, or the historical ones.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use blobflow_blob::Layout;
use blobflow_columns::pending::RowId;
use blobflow_fetch::{Backlog, Event, FetchedColumn, QueueSettings, RowQueue};
use blobflow_runtime::TaskError;
use crossbeam_channel::Sender;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::appender::{Appender, Order, Report};
use crate::sink::base::settings::Staging;
use crate::sink::destination::Destination;
use crate::sink::destination::lifecycle::WriteTarget;
use crate::sink::destination::partition::Partition;
use crate::sink::files::segment::{ClosedFile, ClosedSegment, FileRules, Ticket, WrittenRow};
use crate::sink::plan::WritePlan;

/// The historical target gets the fetch slots and the memory divided by this.
const HISTORICAL_SHARE: usize = 4;

pub(super) struct WriteQueue {
    pub target: WriteTarget,
    pub reports: UnboundedReceiver<Report>,
    /// Each partition's rows start together, so that they share files.
    pub rows: RowQueue<Ticket, Arc<Partition>>,
    appender: Sender<Order>,
    segments: HashMap<Arc<Partition>, Vec<WrittenRow>>,
    /// How many `CloseAll` orders the appender has not answered yet.
    closings: usize,
}

impl WriteQueue {
    pub(super) fn start(
        target: WriteTarget,
        destination: &Arc<Destination>,
        plan: &Arc<WritePlan>,
        rules: &Arc<FileRules>,
    ) -> Result<Self, TaskError> {
        let (context, settings, fetcher) =
            (rules.context.clone(), &destination.settings, &plan.fetched.fetcher);
        let (tasks, slots) = (context.parallelism(), fetcher.concurrency());
        let (mut session, mut memory) = (plan.fetched.session(&context), fetcher.memory());
        let mut most_started = (fetcher.look_ahead() / tasks).max(slots);
        let mut most_rows = most_started;
        if let (WriteTarget::Historical, Some(retention)) = (target, &settings.retention) {
            memory /= (HISTORICAL_SHARE * tasks) as u64;
            session = session.within(memory);
            most_started = (slots / HISTORICAL_SHARE / tasks).max(1);
            most_rows = retention.queue_rows.div_ceil(tasks);
        } else {
            memory /= tasks as u64;
        }
        let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
        let is_one_record =
            |column: &FetchedColumn| rules.managed_blobs || column.layout() == Layout::Scalar;
        if plan.fetched.columns.iter().all(is_one_record)
            && device(context.spill_dir()) == device(destination.table.location().as_ref())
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

        let staged = plan.fetched.queue_with_room_for(most_rows);
        let queue =
            QueueSettings { most_started, backlog: Some(backlog), is_direct: direct, ..staged };
        let to_append = appender.clone();
        // A send fails only if the appender or the task has ended, and that reports its own error.
        let rows = RowQueue::new(session, queue, move |event| match event {
            Event::Fetched(row) => drop(to_append.send(Order::Append(row))),
            Event::MadeRoom => drop(report.send(Report::MadeRoom)),
        })?;
        Ok(Self { target, reports, rows, appender, segments: HashMap::new(), closings: 0 })
    }

    pub(super) fn note_appended(&mut self, rows: Vec<WrittenRow>) {
        self.rows.finish(rows.len());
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
        ClosedSegment { target: self.target, partition, rows, files, other_packs: BTreeSet::new() }
    }

    pub(super) fn note_all_closed(&mut self) {
        self.closings -= 1;
    }

    /// Has the appender store these rows as erased.
    pub(super) fn erase(&self, rows: Arc<HashSet<RowId>>) {
        let _ = self.appender.send(Order::Erase(rows));
    }

    pub(super) fn close_all(&mut self) {
        self.closings += 1;
        // An appender that is gone reports its own failure.
        let _ = self.appender.send(Order::CloseAll);
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closings > 0
    }
}
