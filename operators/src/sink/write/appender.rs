//! The thread that puts finished rows' bytes into BLOB files.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use blobflow_blob::BlobValue;
use blobflow_columns::pending::RowId;
use blobflow_fetch::{Backlog, Body, FetchedRow, Staged};
use blobflow_runtime::TaskError;
use crossbeam_channel::Receiver;
use lru::LruCache;
use tokio::sync::mpsc::UnboundedSender;

use crate::sink::base::error::SinkError;
use crate::sink::destination::Destination;
use crate::sink::destination::partition::Partition;
use crate::sink::files::segment::{ClosedFile, ColumnFiles, FileRules, Ticket, WrittenRow};
use crate::sink::plan::WritePlan;

/// The default of [`BlobSink::open_writers`](crate::sink::BlobSink::open_writers).
const OPEN_WRITERS: usize = 16;
/// Past this many partitions in one epoch, the least recently used segment is closed early.
const MOST_SEGMENTS: usize = 16_384;
/// Rows gather for this long, so that one wake-up and one write serve many.
const LINGER: Duration = Duration::from_millis(2);

pub(super) enum Order {
    Append(FetchedRow<Ticket>),
    /// These rows have been taken down since they were queued.
    Erase(Arc<HashSet<RowId>>),
    CloseAll,
}

pub(super) enum Report {
    /// These rows have joined their partitions' segments, in this order.
    Appended(Vec<WrittenRow>),
    /// The segment's files, by column. They are not synced yet.
    Closed(Arc<Partition>, Vec<Vec<ClosedFile>>),
    AllClosed,
    /// From the row queue, not the appender: another row may start.
    MadeRoom,
}

struct Segment {
    columns: Vec<ColumnFiles>,
    rows: u64,
    weight: u64,
}

pub(super) struct Appender {
    destination: Arc<Destination>,
    plan: Arc<WritePlan>,
    rules: Arc<FileRules>,
    backlog: Arc<Backlog>,
    reports: UnboundedSender<Report>,
    most_open: usize,
    /// The row count and the total row weight at which a segment ends.
    full_segment: (u64, u64),
    segments: LruCache<Arc<Partition>, Segment>,
    /// The segments that may have files open, least recently used first.
    open: VecDeque<Arc<Partition>>,
    erased: Arc<HashSet<RowId>>,
    unreported: Vec<WrittenRow>,
    spent: Vec<Staged>,
    unreleased_bytes: u64,
}

impl Appender {
    pub(super) fn new(
        destination: Arc<Destination>,
        plan: Arc<WritePlan>,
        rules: Arc<FileRules>,
        backlog: Arc<Backlog>,
        reports: UnboundedSender<Report>,
    ) -> Self {
        let options = plan.table.schema().core_options();
        let most_rows = options.target_file_row_num().unwrap_or(i64::MAX);
        let open_writers = destination.settings.open_writers.unwrap_or(OPEN_WRITERS);
        Self {
            most_open: (open_writers / rules.context.parallelism()).max(1),
            full_segment: (most_rows.cast_unsigned(), options.target_file_size().cast_unsigned()),
            destination,
            plan,
            rules,
            backlog,
            reports,
            segments: LruCache::unbounded(),
            open: VecDeque::new(),
            erased: Arc::default(),
            unreported: Vec::new(),
            spent: Vec::new(),
            unreleased_bytes: 0,
        }
    }

    /// Carries out orders until the task ends and drops every sender.
    pub(super) fn run(mut self, orders: &Receiver<Order>, linger: bool) -> Result<(), TaskError> {
        while let Ok(first) = orders.recv() {
            if linger && matches!(first, Order::Append(_)) && self.backlog.is_small() {
                std::thread::sleep(LINGER);
            }
            for order in [first].into_iter().chain(orders.try_iter().take(orders.len())) {
                let goes_on = !self.rules.context.token().is_cancelled()
                    && match order {
                        Order::Append(row) => self.append(row)?,
                        Order::Erase(rows) => {
                            self.erased = rows;
                            true
                        }
                        Order::CloseAll => self.close_all().map(|()| true)?,
                    };
                if !goes_on {
                    return Ok(());
                }
            }
            self.flush()?;
        }
        Ok(())
    }

    /// Returns false if the row's streamed body was abandoned, which leaves its file unusable.
    fn append(&mut self, row: FetchedRow<Ticket>) -> Result<bool, TaskError> {
        let FetchedRow { ticket, mut values, bytes } = row;
        if self.erased.contains(&ticket.id) {
            values.iter_mut().flat_map(BlobValue::elements_mut).for_each(Body::erase);
        }
        self.make_room(&ticket.partition)?;
        let segment = self.segments.get_or_insert_mut_ref(&ticket.partition, || {
            let files = self
                .plan
                .fetched
                .columns
                .iter()
                .map(|_| ColumnFiles::new(&self.rules, &ticket.partition.path));
            Segment { columns: files.collect(), rows: 0, weight: 0 }
        });
        let mut written = Vec::with_capacity(values.len());
        for (files, value) in segment.columns.iter_mut().zip(values) {
            let Some(value) = files.append(value, &mut self.spent)? else { return Ok(false) };
            written.push(value);
        }
        segment.rows += 1;
        segment.weight += ticket.weight;
        let is_full = segment.rows >= self.full_segment.0 || segment.weight >= self.full_segment.1;
        let full = is_full.then(|| ticket.partition.clone());
        self.unreported.push(WrittenRow { ticket, values: written });
        self.unreleased_bytes += bytes;
        match full {
            Some(partition) => self.close(partition)?,
            None if self.backlog.is_worth_releasing(self.unreleased_bytes) => self.flush()?,
            None => {}
        }
        Ok(true)
    }

    fn make_room(&mut self, partition: &Arc<Partition>) -> Result<(), TaskError> {
        if self.open.back() == Some(partition) {
            return Ok(());
        }
        self.open.retain(|other| other != partition);
        if self.open.len() >= self.most_open
            && let Some(oldest) = self.open.pop_front()
            && let Some(segment) = self.segments.peek_mut(&oldest)
        {
            segment.columns.iter_mut().try_for_each(ColumnFiles::park)?;
        }
        if self.segments.len() >= MOST_SEGMENTS
            && !self.segments.contains(partition)
            && let Some((oldest, _)) = self.segments.peek_lru()
        {
            self.close(oldest.clone())?;
        }
        self.open.push_back(partition.clone());
        Ok(())
    }

    /// Flushes the open files, releases the staged bodies, and reports their rows.
    fn flush(&mut self) -> Result<(), TaskError> {
        if self.unreported.is_empty() {
            return Ok(());
        }
        for partition in &self.open {
            let segment = self.segments.peek_mut(partition).into_iter();
            segment.flat_map(|it| &mut it.columns).try_for_each(ColumnFiles::flush)?;
        }
        self.spent.drain(..).try_for_each(Staged::release)?;
        self.backlog.remove(std::mem::take(&mut self.unreleased_bytes));
        if let Some(consumer) = &self.destination.settings.consumer {
            for (column, value) in self
                .unreported
                .iter()
                .flat_map(|row| self.plan.fetched.columns.iter().zip(&row.values))
            {
                for descriptor in value.descriptors.iter().flat_map(|it| it.elements()) {
                    consumer(column.field.name(), descriptor).map_err(|cause| {
                        SinkError::new(format!("the descriptor consumer failed: {cause}"))
                    })?;
                }
            }
        }
        let rows = std::mem::take(&mut self.unreported);
        self.report(Report::Appended(rows));
        Ok(())
    }

    fn close(&mut self, partition: Arc<Partition>) -> Result<(), TaskError> {
        self.flush()?;
        self.open.retain(|other| *other != partition);
        if let Some(mut segment) = self.segments.pop(&partition) {
            for _ in self.plan.unfilled_blobs() {
                let nulls =
                    segment.columns.push_mut(ColumnFiles::new(&self.rules, &partition.path));
                (0..segment.rows)
                    .try_for_each(|_| nulls.append(BlobValue::Null, &mut self.spent).map(drop))?;
            }
            let files =
                segment.columns.into_iter().map(ColumnFiles::close).collect::<Result<_, _>>()?;
            self.report(Report::Closed(partition, files));
        }
        Ok(())
    }

    fn close_all(&mut self) -> Result<(), TaskError> {
        while let Some((partition, _)) = self.segments.peek_lru() {
            self.close(partition.clone())?;
        }
        self.report(Report::AllClosed);
        Ok(())
    }

    fn report(&self, report: Report) {
        // Once the task has ended, dropping the report deletes its files.
        let _ = self.reports.send(report);
    }
}
