//! Reads and transforms a scan's BLOBs ahead of the caller, within its memory.
//!
//! One task cuts the chosen rows into *steps*, and starts a task for each. A step holds its share of
//! the memory until the caller has dropped its batch.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_columns::batch::row_weight;
use blobflow_runtime::ahead;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::chosen::{ChosenRows, Cursor, Picked};
use super::lease::{Holder, Lease, Pin};
use super::plan::{Made, ScanPlan};
use super::view::Version;
use super::{Scan, ScanSettings};
use crate::jobs::error::Error;

/// A step ends with the row that takes it to this weight.
const STEP_BYTES: u64 = 3 << 19;
/// More local steps would only leave the processor's cache before they are used.
const STEPS_FOR_A_CORE: usize = 4;
/// Requests and transforms go on while the caller works, as far as the memory allows.
const SLOW_STEPS: usize = 256;
/// The room for steps is counted in units of this many bytes.
const UNIT: u64 = 1 << 10;

/// A running [`Scan`]. Dropping it ends the scan.
pub struct ScanReader {
    plan: Arc<ScanPlan>,
    schema: SchemaRef,
    gives_sizes: bool,
    total_rows: u64,
    steps: BoxStream<'static, Result<ScanBatch, Error>>,
    lease: Lease,
}

/// A step's rows, before their bytes are copied into a column.
pub struct ScanBatch {
    pub(crate) made: Made,
    /// Those of the rows as they were read, if they are to be computed.
    pub(crate) stamps: Option<RecordBatch>,
    /// If it ends one of an epoch's batches, how many rows all ranks have then taken.
    pub batch_end: Option<u64>,
    pub(crate) cursor: Cursor,
    _room: OwnedSemaphorePermit,
}

impl ScanBatch {
    /// The rows, with each BLOB's size.
    pub fn with_sizes(&self) -> Result<RecordBatch, Error> {
        self.made.with_sizes()
    }

    /// The bytes of its BLOBs, column by column.
    pub fn bodies(&self) -> impl Iterator<Item = &Bytes> {
        self.made.bodies()
    }

    /// Each names a row, and why a transform rejected a BLOB of it.
    pub fn failures(&self) -> &[String] {
        &self.made.failures
    }
}

impl Scan {
    /// Starts to read the version of a `pin`, and renews its hold if this rank `is_holder`.
    #[doc(hidden)]
    pub async fn open_pinned(self, pin: &Pin, is_holder: bool) -> Result<ScanReader, Error> {
        let holder = if is_holder { Holder::Named(pin.name.clone()) } else { Holder::Other };
        let settings = ScanSettings { holder, ..self.settings };
        ScanReader::resume(&settings, Some(&pin.version), Cursor::default()).await
    }
}

impl ScanReader {
    pub(crate) async fn start(settings: &ScanSettings) -> Result<Self, Error> {
        Self::resume(settings, None, Cursor::default()).await
    }

    pub(crate) async fn resume(
        settings: &ScanSettings,
        version: Option<&Version>,
        cursor: Cursor,
    ) -> Result<Self, Error> {
        let (view, mut lease) = Lease::open(settings, version).await?;
        let open = async {
            let plan = Arc::new(ScanPlan::new(view.clone(), settings)?);
            let room = (settings.memory / 2, settings.spill_dir.as_path());
            match ChosenRows::open(&view, &plan.kept, &settings.choice, room, cursor).await {
                Ok(rows) if rows.snapshot == view.version.snapshot() => Ok((plan, rows)),
                other => Err(view.explain(other.err().unwrap_or(Error::OtherRows)).await),
            }
        };
        let (plan, rows) = match open.await {
            Ok(open) => open,
            Err(error) => {
                lease.end().await;
                return Err(error);
            }
        };
        let none = Made {
            rows: RecordBatch::new_empty(plan.with_bytes.clone()),
            blobs: plan.output_blobs().map(|at| (at, None)).collect(),
            failures: Vec::new(),
            dropped: Vec::new(),
        };
        let schema = if settings.gives_sizes {
            none.with_sizes()?.schema()
        } else {
            plan.with_bytes.clone()
        };
        let (total_rows, steps) = (rows.total_rows, steps(plan.clone(), rows, settings.memory / 4));
        Ok(Self { plan, schema, gives_sizes: settings.gives_sizes, total_rows, steps, lease })
    }

    /// The columns of its batches.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The names of those that hold BLOBs.
    pub fn blob_columns(&self) -> impl Iterator<Item = &String> {
        self.plan.output_blobs().map(|at| self.schema.field(at).name())
    }

    /// The table's snapshot, if it has one.
    pub fn snapshot(&self) -> Option<i64> {
        Some(self.plan.view.version.snapshot()).filter(|id| *id > 0)
    }

    /// The next rows, of which there is at least one, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>, Error> {
        while let Some(step) = self.next_step().await? {
            if step.made.rows.num_rows() > 0 {
                return self.rows_of(step).map(Some);
            }
        }
        Ok(None)
    }

    /// Ends the scan early, and waits until its snapshot may expire.
    pub async fn close(&mut self) {
        self.steps = stream::empty().boxed();
        self.lease.end().await;
    }

    /// How many rows an epoch has.
    #[doc(hidden)]
    pub fn total_rows(&self) -> u64 {
        self.total_rows
    }

    /// Like [`Self::next`], but a step may have no rows.
    #[doc(hidden)]
    pub async fn next_step(&mut self) -> Result<Option<ScanBatch>, Error> {
        let step = self.steps.try_next().await;
        if matches!(step, Ok(None)) {
            self.close().await;
        }
        step
    }

    /// The names of the columns whose bytes it reads.
    pub(crate) fn read_blobs(&self) -> Vec<String> {
        self.plan.read_blobs()
    }

    pub(super) fn version(&self) -> &Version {
        &self.plan.view.version
    }

    pub(super) fn rows_of(&self, step: ScanBatch) -> Result<RecordBatch, Error> {
        if self.gives_sizes { step.made.with_sizes() } else { step.made.with_bytes() }
    }
}

/// Cuts the chosen rows into steps.
struct Cutter {
    plan: Arc<ScanPlan>,
    rows: ChosenRows,
    memory: u64,
    room: Arc<Semaphore>,
}

type Step = AbortOnDropHandle<Result<ScanBatch, Error>>;

/// The steps that are under way take up to `memory` bytes.
fn steps(
    plan: Arc<ScanPlan>,
    rows: ChosenRows,
    memory: u64,
) -> BoxStream<'static, Result<ScanBatch, Error>> {
    let (view, is_slow) =
        (plan.view.clone(), plan.view.is_remote || plan.transformed().next().is_some());
    let at_once = (STEPS_FOR_A_CORE * cores()).max(if is_slow { SLOW_STEPS } else { 0 });
    let room = Semaphore::new(units(memory) as usize).into();
    let cutter = Cutter { plan, rows, memory, room };
    let started = stream::try_unfold(cutter, |mut cutter| async move {
        Ok(cutter.start().await?.map(|step| (step, cutter)))
    });
    let finish = move |step: Result<Step, Error>| {
        let view = view.clone();
        async move {
            match async { step?.await? }.await {
                Err(error) => Err(view.explain(error).await),
                done => done,
            }
        }
    };
    ahead(started, at_once).then(finish).boxed()
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// Runs `work` in a pool with a thread for each core. In the caller's pool it would visit dozens of
/// threads, and the allocator would keep a heap of decoded images for each.
fn on_a_core<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> AbortOnDropHandle<T> {
    static POOL: LazyLock<Option<Runtime>> = LazyLock::new(|| {
        Builder::new_current_thread()
            .max_blocking_threads(cores())
            .thread_name("transform")
            .build()
            .ok()
    });
    let _there = POOL.as_ref().map(Runtime::enter);
    AbortOnDropHandle::new(spawn_blocking(work))
}

fn units(bytes: u64) -> u32 {
    bytes.div_ceil(UNIT).clamp(1, 1 << 28) as u32
}

impl Cutter {
    async fn start(&mut self) -> Result<Option<Step>, Error> {
        let (plan, mut weight, mut largest) = (self.plan.clone(), 0, 0);
        let cut = |rows: &RecordBatch| {
            let (plain, mut count) = (row_weight(rows), 0);
            while count < rows.num_rows() && weight < STEP_BYTES {
                let (size, own) = plan.weigh(rows, count);
                (count, weight, largest) =
                    (count + 1, own.saturating_add(weight + plain), largest.max(size));
            }
            count
        };
        let Some(Picked { rows, numbers, names, batch_end }) = self.rows.next(cut).await? else {
            return Ok(None);
        };
        if largest > self.memory.max(STEP_BYTES) {
            return Err(Error::RowTooLarge(largest));
        }
        let Ok(room) = self.room.clone().acquire_many_owned(units(weight.min(self.memory))).await
        else {
            return Ok(None);
        };
        let cursor = self.rows.cursor.clone();
        Ok(Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let blobs = plan.blobs_of(&rows);
            let bodies =
                if blobs.is_empty() { Vec::new() } else { plan.view.read_all(blobs).await? };
            let names = names.filter(|_| plan.gives_stamps);
            let stamps = names.map(|names| plan.stamp(&rows, &names, &bodies)).transpose()?;
            let made = if plan.transformed().next().is_some() {
                on_a_core(move || plan.make(&rows, &numbers, bodies)).await?
            } else {
                plan.make(&rows, &numbers, bodies)
            };
            Ok(ScanBatch { made: made?, stamps, batch_end, cursor, _room: room })
        }))))
    }
}
