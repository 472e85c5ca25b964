//! Follows one task's rows from their arrival to the files that are sealed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use blobflow_blob::takedown::Takedowns;
use blobflow_columns::batch::{row_keys, row_weight};
use blobflow_columns::pending::PendingRows;
use blobflow_fetch::{Row, attachment};
use blobflow_runtime::{Counter, Load, TaskContext, TaskError};
use blobflow_storage::Unsealed;

use super::appender::Report;
use super::finish::{Finished, Finisher};
use super::queue::WriteQueue;
use super::rows;
use crate::sink::base::overlay;
use crate::sink::base::settings::Staging;
use crate::sink::destination::Destination;
use crate::sink::destination::lifecycle::{Acknowledgement, Phase, WriteTarget};
use crate::sink::destination::partition::Partition;
use crate::sink::files::sealed::{Committable, SealedFiles};
use crate::sink::files::segment::{ClosedSegment, FileRules, Ticket, WrittenRow};
use crate::sink::plan::WritePlan;
use crate::sink::routing::dispatch::RoutedBatch;

/// The memory, over all tasks, for rows that wait for their fetch. Rows that wait for their Parquet
/// file may take half as much again.
const ROW_MEMORY: u64 = 48 << 20;
/// The bookkeeping of a row, beside its columns.
const ROW_OVERHEAD: u64 = 192;

pub(super) struct ActiveWriter {
    pub destination: Arc<Destination>,
    pub plan: Arc<WritePlan>,
    rules: Arc<FileRules>,
    pub pending: PendingRows,
    /// The columns that a row can lose once it is appended, since the next barrier seals it.
    attachments: Vec<usize>,
    queues: Vec<WriteQueue>,
    /// A report that `ready` has taken from a queue.
    received: Option<(usize, Report)>,
    closed: Vec<ClosedSegment>,
    finisher: Finisher,
    finished: Finished,
    written_rows: Counter,
    historical_rows: Counter,
    /// For each partition that can expire, how many of its rows are in no finished file yet.
    unfinished: HashMap<(WriteTarget, Arc<Partition>), u64>,
    waiting_weight: u64,
    appended_weight: u64,
    input_ended: bool,
    /// The record against which the pending rows have been checked.
    takedowns: Arc<Takedowns>,
}

impl ActiveWriter {
    pub(super) fn new(
        destination: &Arc<Destination>,
        plan: &Arc<WritePlan>,
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let mut rules = FileRules::new(
            &destination.table,
            &plan.table,
            &destination.file_tag.borrow(),
            context,
        );
        rules.wants_sha256 = plan.fetched.wants_sha256();
        rules.wants_descriptors |= destination.settings.consumer.is_some();
        let (rules, is_staged) = (Arc::new(rules), destination.settings.staging == Staging::Staged);
        Ok(Self {
            finisher: Finisher::new(destination, plan, &rules)?,
            destination: destination.clone(),
            plan: plan.clone(),
            rules,
            pending: PendingRows::default(),
            attachments: attachment::columns_in(&plan.working).filter(|_| is_staged).collect(),
            queues: Vec::new(),
            received: None,
            closed: Vec::new(),
            finished: Finished::default(),
            written_rows: context.counter("written.rows"),
            historical_rows: context.counter("historical.rows"),
            unfinished: HashMap::new(),
            waiting_weight: 0,
            appended_weight: 0,
            input_ended: false,
            takedowns: plan.fetched.guards.known_takedowns(),
        })
    }

    pub(super) fn accept(&mut self, routed: RoutedBatch) -> Result<(), TaskError> {
        let RoutedBatch { rows, slices, .. } = routed;
        let mut values = rows::to_fetch(&self.plan, &rows)?;
        let keys =
            self.plan.has_key().then(|| row_keys(rows.project(&self.plan.key_columns)?.columns()));
        let attached_weight = row_weight(&rows.project(&self.attachments)?);
        let (keys, weight) =
            (keys.transpose()?, row_weight(&rows) - attached_weight + ROW_OVERHEAD);
        let routes = self.destination.routes.borrow().clone();
        let (mut next, ids) = (0, self.pending.add(rows));
        for slice in slices {
            // Rows between slices were dropped as repeats.
            self.pending.remove(ids.start + next..ids.start + slice.rows.start as u64);
            next = slice.rows.end as u64;
            // A router with a stale route table may have sent a retired partition's rows as live.
            let is_retired = routes.phase(&slice.partition) == Phase::Retired;
            let target = if is_retired { WriteTarget::Historical } else { slice.target };
            if target == WriteTarget::Historical {
                self.historical_rows.add(slice.rows.len() as u64);
            }
            self.waiting_weight += (weight + attached_weight) * slice.rows.len() as u64;
            if slice.partition.end.is_some() {
                *self.unfinished.entry((target, slice.partition.clone())).or_default() +=
                    slice.rows.len() as u64;
            }
            let queued = slice.rows.map(|row| Row {
                ticket: Ticket {
                    id: ids.start + row as u64,
                    partition: slice.partition.clone(),
                    weight,
                    attached_weight,
                },
                values: std::mem::take(&mut values[row]),
                key: keys.as_ref().map(|keys| keys.row(row).data().into()),
            });
            self.queue(target)?.rows.push(&slice.partition, queued);
        }
        self.pending.remove(ids.start + next..ids.end);
        self.start_rows();
        Ok(())
    }

    fn start_rows(&mut self) {
        let is_cut_off = self.input_ended
            || self.waiting_weight > self.row_memory()
            || self.destination.blocked_routers.load(Ordering::Acquire) > 0;
        // One full queue blocks the input, so the other queues get no more rows either.
        let full = self.queues.iter().position(|queue| queue.rows.load() == Load::Full);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.rows.start_rows(is_cut_off || full.is_some_and(|full| full != index));
        }
    }

    pub(super) fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_rows();
    }

    fn queue(&mut self, target: WriteTarget) -> Result<&mut WriteQueue, TaskError> {
        if let Some(index) = self.queues.iter().position(|queue| queue.target == target) {
            return Ok(&mut self.queues[index]);
        }
        Ok(self.queues.push_mut(WriteQueue::start(
            target,
            &self.destination,
            &self.plan,
            &self.rules,
        )?))
    }

    fn row_memory(&self) -> u64 {
        ROW_MEMORY / self.rules.context.parallelism().min(8) as u64
    }

    /// `epoch` is the one that will seal the report's rows.
    fn handle(&mut self, queue: usize, report: Report, epoch: u64) -> Result<(), TaskError> {
        match report {
            Report::Appended(rows) => {
                self.show_in_overlay(&rows, epoch)?;
                let weight: u64 = rows.iter().map(|row| row.ticket.weight).sum();
                self.written_rows.add(rows.len() as u64);
                self.waiting_weight -= weight;
                self.appended_weight += weight;
                if !self.attachments.is_empty() {
                    self.waiting_weight -=
                        rows.iter().map(|row| row.ticket.attached_weight).sum::<u64>();
                    self.pending.shed(rows.iter().map(|row| row.ticket.id), &self.attachments)?;
                }
                self.queues[queue].note_appended(rows);
            }
            Report::Closed(partition, files) => {
                self.closed.push(self.queues[queue].note_closed(partition, files))
            }
            Report::MadeRoom => {}
            Report::AllClosed => self.queues[queue].note_all_closed(),
        }
        Ok(())
    }

    fn show_in_overlay(&self, written: &[WrittenRow], epoch: u64) -> Result<(), TaskError> {
        let Some(layers) = &self.destination.settings.overlay else { return Ok(()) };
        let working =
            self.pending.gather(&written.iter().map(|row| row.ticket.id).collect::<Vec<_>>())?;
        let (stored, key) = (
            rows::to_store(&self.plan, &working, written)?,
            self.plan.table.schema().primary_keys(),
        );
        overlay::record(layers, key, epoch, stored, &rows::deletes(&self.plan, &working)?)
    }

    /// A row may wait long for its fetch, and be taken down meanwhile.
    fn follow_takedowns(&mut self) -> Result<(), TaskError> {
        let takedowns = self.plan.fetched.guards.known_takedowns();
        if !Arc::ptr_eq(&takedowns, &self.takedowns) {
            let erased = Arc::new(self.pending.matching(|rows| takedowns.erased_rows(rows))?);
            self.queues.iter().for_each(|queue| queue.erase(erased.clone()));
            self.takedowns = takedowns;
        }
        Ok(())
    }

    fn handle_waiting_reports(&mut self, epoch: u64) -> Result<(), TaskError> {
        self.follow_takedowns()?;
        if let Some((queue, report)) = self.received.take() {
            self.handle(queue, report, epoch)?;
        }
        for queue in 0..self.queues.len() {
            while let Ok(report) = self.queues[queue].reports.try_recv() {
                self.handle(queue, report, epoch)?;
            }
        }
        Ok(())
    }

    async fn finish_closed(&mut self) -> Result<(), TaskError> {
        if self.closed.is_empty() {
            return Ok(());
        }
        let (segments, mut ids) = (std::mem::take(&mut self.closed), Vec::new());
        for segment in &segments {
            if let Some(count) =
                self.unfinished.get_mut(&(segment.target, segment.partition.clone()))
            {
                *count -= segment.rows.len() as u64;
            }
            for row in &segment.rows {
                ids.push(row.ticket.id);
                self.appended_weight -= row.ticket.weight;
            }
        }
        self.rules.context.fail_point("seal.blobs_closed")?;
        self.finisher.finish(segments, &self.pending, &mut self.finished).await?;
        self.pending.remove(ids);
        Ok(())
    }

    pub(super) async fn seal(&mut self, epoch: u64) -> Result<SealedFiles, TaskError> {
        self.handle_waiting_reports(epoch)?;
        self.queues.iter_mut().for_each(WriteQueue::close_all);
        for queue in 0..self.queues.len() {
            // A file with half a body in it closes after that body, and joins a later checkpoint.
            while self.queues[queue].is_closing() && !self.queues[queue].rows.is_streaming() {
                match self.queues[queue].reports.recv().await {
                    Some(report) => self.handle(queue, report, epoch)?,
                    // The appender failed, and its error is about to end the task.
                    None => std::future::pending().await,
                }
            }
        }
        self.start_rows();
        self.finish_closed().await?;
        self.rules.context.fail_point("seal.synced")?;

        let acknowledge =
            |((target, partition), unfinished): (&(WriteTarget, Arc<Partition>), &u64)| {
                let (path, end) = (partition.path.clone(), partition.end?);
                Some(Acknowledgement {
                    target: *target,
                    partition: path,
                    end,
                    unfinished: *unfinished,
                })
            };
        let acknowledgements = self.unfinished.iter().filter_map(acknowledge).collect();
        self.unfinished.retain(|_, unfinished| *unfinished > 0);
        self.finisher.seal();
        let Finished { committable, files, .. } = std::mem::take(&mut self.finished);
        let sealed = Committable { acknowledgements, ..committable }.seal()?;
        files.into_iter().for_each(Unsealed::keep);
        Ok(sealed)
    }

    pub(super) fn load(&self) -> Load {
        let any = |load| self.queues.iter().any(|queue| queue.rows.load() == load);
        if any(Load::Full) || self.waiting_weight > self.row_memory() {
            Load::Full
        } else if any(Load::Busy) {
            Load::Busy
        } else {
            Load::Idle
        }
    }

    pub(super) async fn ready(&mut self) {
        std::future::poll_fn(|context| {
            for (index, queue) in self.queues.iter_mut().enumerate() {
                if self.received.is_none()
                    && let Poll::Ready(Some(report)) = queue.reports.poll_recv(context)
                {
                    self.received = Some((index, report));
                }
            }
            if self.received.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    pub(super) async fn advance(&mut self, last_sealed_epoch: u64) -> Result<(), TaskError> {
        self.handle_waiting_reports(last_sealed_epoch + 1)?;
        self.start_rows();
        // Wait for the last commit. Rows written before it would get older sequence numbers than
        // its rows, and a key's old value would win.
        if self.plan.has_key() && *self.destination.committed.borrow() < last_sealed_epoch {
            return Ok(());
        }
        let had_closed = !self.closed.is_empty();
        self.finish_closed().await?;
        if self.queues.iter().any(WriteQueue::is_closing) {
            return Ok(());
        }
        if self.appended_weight > self.row_memory() / 2 {
            self.queues.iter_mut().for_each(WriteQueue::close_all);
        } else if had_closed && self.appended_weight < self.row_memory() / 8 {
            self.pending.compact()?;
        }
        Ok(())
    }
}
