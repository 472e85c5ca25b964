//! Follows one task's rows from their arrival to the files that are sealed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use blobflow_runtime::{Counter, Load, TaskContext, TaskError};

use super::appender::{Report, Ticket, WrittenRow};
use super::early_sync::EarlySync;
use super::finish::{Finished, Finisher};
use super::lane::{ClosedSegment, Lane, QueuedRow};
use super::output::Unsealed;
use super::rows;
use super::sealed::{SealedFiles, Tally};
use super::segment::FileRules;
use super::upload::Uploader;
use crate::batch::ledger::Ledger;
use crate::batch::{row_keys, row_weight};
use crate::sink::committer::Destination;
use crate::sink::plan::Plan;
use crate::sink::routing::dispatch::{Dispatcher, Shipment};
use crate::sink::routing::lifecycle::{Acknowledgement, Phase, Target};
use crate::sink::routing::partition::Partition;
use crate::sink::{Detail, overlay};

/// The memory, over all tasks, for rows that wait for their fetch. Rows that wait for their Parquet
/// file may take half as much again.
const ROW_MEMORY: u64 = 48 << 20;
/// The bookkeeping of a row, beside its columns.
const ROW_OVERHEAD: u64 = 192;

pub(super) struct Running {
    pub destination: Arc<Destination>,
    pub plan: Arc<Plan>,
    rules: Arc<FileRules>,
    /// Splits rows that came without the sink's router.
    pub dispatcher: Dispatcher,
    pub ledger: Ledger,
    lanes: Vec<Lane>,
    /// A report that `ready` has taken from a lane.
    received: Option<(usize, Report)>,
    closed: Vec<ClosedSegment>,
    finisher: Finisher,
    finished: Finished,
    tally: Tally,
    written_rows: Counter,
    historical_rows: Counter,
    /// Rows that no finished file holds, for partitions that can expire.
    unfinished: HashMap<(Target, Arc<Partition>), u64>,
    waiting_weight: u64,
    appended_weight: u64,
    input_ended: bool,
}

impl Running {
    pub(super) fn new(
        destination: &Arc<Destination>,
        plan: &Arc<Plan>,
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let (settings, options) = (&destination.settings, plan.table.schema().core_options());
        let rules = Arc::new(FileRules {
            context: context.clone(),
            table_folder: settings.table.location().into(),
            uploader: Uploader::of(&settings.table, context),
            early_sync: EarlySync::default(),
            prefix: format!("{}{}", options.data_file_prefix(), *destination.file_tag.borrow()),
            packs: plan.has_key(),
            target_size: options.blob_target_file_size().cast_unsigned(),
            wants_sha256: plan.wants_sha256,
            wants_content_type: settings.details.contains(&Detail::ContentType),
            wants_descriptors: plan.has_key() || settings.consumer.is_some(),
        });
        Ok(Self {
            dispatcher: Dispatcher::new(destination, plan.clone(), 1)?,
            finisher: Finisher::new(&settings.table, plan, &rules)?,
            destination: destination.clone(),
            plan: plan.clone(),
            rules,
            ledger: Ledger::default(),
            lanes: Vec::new(),
            received: None,
            closed: Vec::new(),
            finished: Finished::default(),
            tally: Tally::default(),
            written_rows: context.counter("written.rows"),
            historical_rows: context.counter("historical.rows"),
            unfinished: HashMap::new(),
            waiting_weight: 0,
            appended_weight: 0,
            input_ended: false,
        })
    }

    pub(super) fn accept(&mut self, shipment: Shipment) -> Result<(), TaskError> {
        let Shipment { rows, parcels, .. } = shipment;
        let mut values = rows::to_fetch(&self.plan, &rows)?;
        let keys =
            self.plan.has_key().then(|| row_keys(rows.project(&self.plan.key_columns)?.columns()));
        let (keys, weight) = (keys.transpose()?, row_weight(&rows) + ROW_OVERHEAD);
        let routes = self.destination.routes.borrow().clone();
        let (mut next, ids) = (0, self.ledger.add(rows));
        for parcel in parcels {
            // Rows between parcels were repeats.
            self.ledger.remove(ids.start + next..ids.start + parcel.rows.start as u64);
            next = parcel.rows.end as u64;
            // A batch that a stale table sent to a retired partition's own target is rerouted.
            let is_retired = routes.phase(&parcel.partition) == Phase::Retired;
            let target = if is_retired { Target::Historical } else { parcel.target };
            if target == Target::Historical {
                self.historical_rows.add(parcel.rows.len() as u64);
            }
            self.waiting_weight += weight * parcel.rows.len() as u64;
            if parcel.partition.end.is_some() {
                *self.unfinished.entry((target, parcel.partition.clone())).or_default() +=
                    parcel.rows.len() as u64;
            }
            let queued = parcel.rows.map(|row| QueuedRow {
                ticket: Ticket {
                    id: ids.start + row as u64,
                    partition: parcel.partition.clone(),
                    weight,
                },
                values: std::mem::take(&mut values[row]),
                key: keys.as_ref().map(|keys| keys.row(row).data().into()),
            });
            self.lane(target)?.enqueue(&parcel.partition, queued);
        }
        self.ledger.remove(ids.start + next..ids.end);
        self.start_rows();
        Ok(())
    }

    fn start_rows(&mut self) {
        self.lanes.iter_mut().for_each(Lane::start_rows);
        let is_starved = self.input_ended
            || self.waiting_weight > self.row_memory()
            || self.destination.blocked_routers.load(Ordering::Acquire) > 0;
        // One full lane holds the input back from all.
        let is_starved = is_starved || self.lanes.iter().any(|lane| lane.load() == Load::Full);
        self.lanes.iter().for_each(|lane| lane.holding.set_starved(is_starved));
    }

    pub(super) fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_rows();
    }

    fn lane(&mut self, target: Target) -> Result<&mut Lane, TaskError> {
        if let Some(index) = self.lanes.iter().position(|lane| lane.target == target) {
            return Ok(&mut self.lanes[index]);
        }
        Ok(self.lanes.push_mut(Lane::start(target, &self.destination, &self.plan, &self.rules)?))
    }

    fn row_memory(&self) -> u64 {
        ROW_MEMORY / self.rules.context.parallelism().min(8) as u64
    }

    /// `epoch` is the one that will seal the report's rows.
    fn handle(&mut self, lane: usize, report: Report, epoch: u64) -> Result<(), TaskError> {
        match report {
            Report::Appended(rows) => {
                self.show_in_overlay(&rows, epoch)?;
                let weight: u64 = rows.iter().map(|row| row.ticket.weight).sum();
                self.written_rows.add(rows.len() as u64);
                self.waiting_weight -= weight;
                self.appended_weight += weight;
                self.lanes[lane].note_appended(rows);
            }
            Report::Closed(partition, files) => {
                self.closed.push(self.lanes[lane].note_closed(partition, files))
            }
            Report::MadeRoom => {}
            Report::AllClosed => self.lanes[lane].note_all_closed(),
        }
        Ok(())
    }

    fn show_in_overlay(&self, written: &[WrittenRow], epoch: u64) -> Result<(), TaskError> {
        let Some(layers) = &self.destination.settings.overlay else { return Ok(()) };
        let working =
            self.ledger.gather(&written.iter().map(|row| row.ticket.id).collect::<Vec<_>>())?;
        let (stored, key) = (
            rows::to_store(&self.plan, &working, written)?,
            self.plan.table.schema().primary_keys(),
        );
        overlay::record(layers, key, epoch, stored, &rows::deletes(&self.plan, &working)?)
    }

    fn handle_waiting_reports(&mut self, epoch: u64) -> Result<(), TaskError> {
        if let Some((lane, report)) = self.received.take() {
            self.handle(lane, report, epoch)?;
        }
        for lane in 0..self.lanes.len() {
            while let Ok(report) = self.lanes[lane].reports.try_recv() {
                self.handle(lane, report, epoch)?;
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
                self.tally.add(row);
            }
        }
        self.rules.context.fail_point("seal.blobs_closed")?;
        self.finisher.finish(segments, &self.ledger, &mut self.finished).await?;
        self.ledger.remove(ids);
        Ok(())
    }

    pub(super) async fn seal(&mut self, epoch: u64) -> Result<SealedFiles, TaskError> {
        self.handle_waiting_reports(epoch)?;
        self.lanes.iter_mut().for_each(Lane::close_all);
        for lane in 0..self.lanes.len() {
            // A file with half a body in it closes after that body, and joins a later checkpoint.
            while self.lanes[lane].is_closing() && !self.lanes[lane].is_streaming() {
                match self.lanes[lane].reports.recv().await {
                    Some(report) => self.handle(lane, report, epoch)?,
                    // The appender failed, and its error is about to end the task.
                    None => std::future::pending().await,
                }
            }
        }
        self.start_rows();
        self.finish_closed().await?;
        self.rules.context.fail_point("seal.synced")?;

        let acknowledge = |((target, partition), unfinished): (&(Target, Arc<Partition>), &u64)| {
            let (path, end) = (partition.path.clone(), partition.end?);
            Some(Acknowledgement { target: *target, partition: path, end, unfinished: *unfinished })
        };
        let acknowledgements = self.unfinished.iter().filter_map(acknowledge).collect();
        self.unfinished.retain(|_, unfinished| *unfinished > 0);
        let Finished { messages, files, .. } = std::mem::take(&mut self.finished);
        let sealed =
            SealedFiles::new(&messages, std::mem::take(&mut self.tally), acknowledgements)?;
        files.into_iter().for_each(Unsealed::keep);
        Ok(sealed)
    }

    pub(super) fn load(&self) -> Load {
        let any = |load| self.lanes.iter().any(|lane| lane.load() == load);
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
            for (index, lane) in self.lanes.iter_mut().enumerate() {
                if self.received.is_none()
                    && let Poll::Ready(Some(report)) = lane.reports.poll_recv(context)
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
        // A key's new value would lose to its old one if that is still on its way into the table.
        if self.plan.has_key() && *self.destination.committed.borrow() < last_sealed_epoch {
            return Ok(());
        }
        let had_closed = !self.closed.is_empty();
        self.finish_closed().await?;
        if self.lanes.iter().any(Lane::is_closing) {
            return Ok(());
        }
        if self.appended_weight > self.row_memory() / 2 {
            self.lanes.iter_mut().for_each(Lane::close_all);
        } else if had_closed && self.appended_weight < self.row_memory() / 8 {
            self.ledger.compact()?;
        }
        Ok(())
    }
}
