//! One task of the BLOB sink.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use blobflow_runtime::{
    Counter, Load, Saved, SinkWriter, Snapshot, TaskContext, TaskError, async_trait,
};
use serde::{Deserialize, Serialize};

use super::appender::{Report, Ticket};
use super::finish::{Finished, Finisher};
use super::lane::{ClosedSegment, Lane, QueuedRow};
use super::output::Unsealed;
use super::rows;
use super::sealed::{SealedFiles, Tally};
use super::segment::FileRules;
use crate::batch::ledger::Ledger;
use crate::batch::{SavedRows, row_keys, row_weight};
use crate::sink::Detail;
use crate::sink::committer::Destination;
use crate::sink::plan::Plan;
use crate::sink::routing::dispatch::{Dispatcher, Shipment};
use crate::sink::routing::lifecycle::{Acknowledgement, Phase, Target};
use crate::sink::routing::partition::Partition;

/// The memory, over all tasks, for rows that wait for their fetch. Rows that wait for their Parquet
/// file may take half as much again.
const ROW_MEMORY: u64 = 48 << 20;
/// The bookkeeping of a row, beside its columns.
const ROW_OVERHEAD: u64 = 192;

#[derive(Serialize, Deserialize)]
enum Stored {
    V1(SavedRows),
}

/// One task of a [`BlobSink`](crate::sink::BlobSink). Only the runtime uses it.
pub struct BlobWriter {
    destination: Arc<Destination>,
    context: TaskContext,
    /// Made at the first rows, whose schema may be what creates the table.
    running: Option<Running>,
    last_sealed_epoch: u64,
}

struct Running {
    destination: Arc<Destination>,
    plan: Arc<Plan>,
    rules: Arc<FileRules>,
    /// Splits rows that came without the sink's router.
    dispatcher: Dispatcher,
    ledger: Ledger,
    lanes: Vec<Lane>,
    /// A report that `ready` has taken from a lane.
    received: Option<(usize, Report)>,
    closed: Vec<ClosedSegment>,
    finisher: Finisher,
    finished: Finished,
    tally: Tally,
    written_rows: Counter,
    /// Rows that no finished file holds, for partitions that can expire.
    unfinished: HashMap<(Target, Arc<Partition>), u64>,
    waiting_weight: u64,
    appended_weight: u64,
}

impl BlobWriter {
    pub(in crate::sink) async fn open(
        destination: Arc<Destination>,
        context: &TaskContext,
        saved: &Saved,
        routed: bool,
    ) -> Result<Self, TaskError> {
        let last_sealed_epoch = *destination.committed.borrow();
        let mut writer =
            Self { destination, context: context.clone(), running: None, last_sealed_epoch };
        let decode = |all: Vec<Stored>| -> Result<Vec<_>, TaskError> {
            let batches: Result<Vec<_>, _> =
                all.iter().map(|Stored::V1(rows)| rows.decode()).collect();
            Ok(batches?.concat())
        };
        let all = decode(saved.all()?)?;
        let Some(first) = all.first() else { return Ok(writer) };
        let running = writer.running(first.schema_ref()).await?;
        if !routed || running.dispatcher.is_free() {
            writer.write(decode(saved.share()?)?).await?;
            return Ok(writer);
        }
        // The rows go where the router would send them today, at today's parallelism.
        let mut router =
            Dispatcher::new(&running.destination, running.plan.clone(), context.parallelism())?;
        for batch in &all {
            let shipments = router.dispatch(batch, None)?.into_iter();
            shipments
                .filter(|it| it.task() == context.index())
                .try_for_each(|it| running.accept(it))?;
        }
        Ok(writer)
    }

    pub(super) async fn accept(&mut self, shipment: Shipment) -> Result<(), TaskError> {
        self.running(shipment.rows.schema_ref()).await?.accept(shipment)
    }

    async fn running(&mut self, input: &Schema) -> Result<&mut Running, TaskError> {
        Ok(match &mut self.running {
            Some(running) => running,
            empty => {
                let plan = self.destination.plan(input).await?;
                empty.insert(Running::new(&self.destination, plan, &self.context)?)
            }
        })
    }
}

impl Running {
    fn new(
        destination: &Arc<Destination>,
        plan: &Arc<Plan>,
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let (settings, options) = (&destination.settings, plan.table.schema().core_options());
        let rules = Arc::new(FileRules {
            context: context.clone(),
            table_folder: settings.table.location().into(),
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
            unfinished: HashMap::new(),
            waiting_weight: 0,
            appended_weight: 0,
        })
    }

    fn accept(&mut self, shipment: Shipment) -> Result<(), TaskError> {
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
            self.lane(target).enqueue(&parcel.partition, queued);
        }
        self.ledger.remove(ids.start + next..ids.end);
        self.lanes.iter_mut().for_each(Lane::start_rows);
        Ok(())
    }

    fn lane(&mut self, target: Target) -> &mut Lane {
        match self.lanes.iter().position(|lane| lane.target == target) {
            Some(index) => &mut self.lanes[index],
            None => {
                self.lanes.push_mut(Lane::start(target, &self.destination, &self.plan, &self.rules))
            }
        }
    }

    fn row_memory(&self) -> u64 {
        ROW_MEMORY / self.rules.context.parallelism().min(8) as u64
    }

    fn handle(&mut self, lane: usize, report: Report) {
        match report {
            Report::Appended(rows) => {
                let weight: u64 = rows.iter().map(|row| row.ticket.weight).sum();
                self.written_rows.add(rows.len() as u64);
                self.waiting_weight -= weight;
                self.appended_weight += weight;
                self.lanes[lane].note_appended(rows);
            }
            Report::Closed(partition, files) => {
                self.closed.push(self.lanes[lane].note_closed(partition, files))
            }
            Report::AllClosed => self.lanes[lane].note_all_closed(),
        }
    }

    fn handle_waiting_reports(&mut self) {
        if let Some((lane, report)) = self.received.take() {
            self.handle(lane, report);
        }
        for lane in 0..self.lanes.len() {
            while let Ok(report) = self.lanes[lane].reports.try_recv() {
                self.handle(lane, report);
            }
        }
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

    async fn seal(&mut self) -> Result<SealedFiles, TaskError> {
        self.handle_waiting_reports();
        self.lanes.iter_mut().for_each(Lane::close_all);
        for lane in 0..self.lanes.len() {
            // A file with half a body in it closes after that body, and joins a later checkpoint.
            while self.lanes[lane].is_closing() && !self.lanes[lane].is_streaming() {
                match self.lanes[lane].reports.recv().await {
                    Some(report) => self.handle(lane, report),
                    // The appender failed, and its error is about to end the task.
                    None => std::future::pending().await,
                }
            }
            self.lanes[lane].start_rows();
        }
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
}

#[async_trait]
impl SinkWriter for BlobWriter {
    type In = RecordBatch;
    type Sealed = SealedFiles;

    async fn write(&mut self, batches: Vec<RecordBatch>) -> Result<(), TaskError> {
        for batch in batches {
            let running = self.running(batch.schema_ref()).await?;
            running
                .dispatcher
                .dispatch(&batch, None)?
                .into_iter()
                .try_for_each(|it| running.accept(it))?;
        }
        Ok(())
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<SealedFiles>, TaskError> {
        self.last_sealed_epoch = unfinished.epoch();
        let Some(running) = &mut self.running else { return Ok(Vec::new()) };
        let sealed = running.seal().await?;
        unfinished.put(&Stored::V1(running.ledger.save()?))?;
        Ok(vec![sealed])
    }

    fn load(&self) -> Load {
        let Some(running) = &self.running else { return Load::Idle };
        let any = |load| running.lanes.iter().any(|lane| lane.load() == load);
        if any(Load::Full) || running.waiting_weight > running.row_memory() {
            Load::Full
        } else if any(Load::Busy) {
            Load::Busy
        } else {
            Load::Idle
        }
    }

    async fn ready(&mut self) {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        std::future::poll_fn(|context| {
            for (index, lane) in running.lanes.iter_mut().enumerate() {
                if running.received.is_none()
                    && let Poll::Ready(Some(report)) = lane.reports.poll_recv(context)
                {
                    running.received = Some((index, report));
                }
            }
            if running.received.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    async fn advance(&mut self) -> Result<(), TaskError> {
        let Some(running) = &mut self.running else { return Ok(()) };
        running.handle_waiting_reports();
        running.lanes.iter_mut().for_each(Lane::start_rows);
        // A key's new value would lose to its old one if that is still on its way into the table.
        if running.plan.has_key() && *self.destination.committed.borrow() < self.last_sealed_epoch {
            return Ok(());
        }
        let had_closed = !running.closed.is_empty();
        running.finish_closed().await?;
        if running.lanes.iter().any(Lane::is_closing) {
            return Ok(());
        }
        if running.appended_weight > running.row_memory() / 2 {
            running.lanes.iter_mut().for_each(Lane::close_all);
        } else if had_closed && running.appended_weight < running.row_memory() / 8 {
            running.ledger.compact()?;
        }
        Ok(())
    }
}
