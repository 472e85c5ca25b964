//! The batches that go to a function, and its answers.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use blobflow_fetch::LocalFault;
use blobflow_runtime::{BoxError, Cancelled};
use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::jobs::error::Error;
use crate::jobs::scan::plan::Made;

/// How many calls wait for the function, as far as the memory allows.
const CALLS_AHEAD: usize = 64;

/// The rows for one call of a function.
#[derive(Default)]
pub struct Call {
    /// Parts of a scan's steps, with their stamps.
    pieces: Vec<(Made, RecordBatch)>,
    pub(super) rows: usize,
    bytes: u64,
}

/// The call that is being filled, those that are full, and those that the function has.
#[derive(Default)]
pub(super) struct Calls {
    filling: Call,
    ready: VecDeque<Call>,
    sent: VecDeque<Arc<Call>>,
}

/// What a function made of a [`Call`].
pub enum Answer {
    /// A row of new columns for each of its rows.
    Values(RecordBatch),
    /// Why it failed, which may be the fault of a row.
    Failed(String),
    /// Why it cannot go on, whatever the rows.
    Fatal(BoxError),
}

/// Where a function runs. It answers the calls in their order, and stops the job by hanging up.
pub struct Worker {
    calls: mpsc::Sender<Arc<Call>>,
    pub(super) answers: UnboundedReceiver<Answer>,
}

impl Call {
    fn push(&mut self, made: Made, stamps: RecordBatch) {
        self.rows += made.rows.num_rows();
        self.bytes += made.bodies().map(|body| body.len() as u64).sum::<u64>();
        self.pieces.push((made, stamps));
    }

    fn halves(&self) -> [Self; 2] {
        let mut halves = [Self::default(), Self::default()];
        for (made, stamps) in &self.pieces {
            let count = made.rows.num_rows();
            let first = count.min(self.rows / 2 - halves[0].rows);
            for (half, (start, count)) in
                halves.iter_mut().zip([(0, first), (first, count - first)])
            {
                if count > 0 {
                    half.push(made.slice(start, count), stamps.slice(start, count));
                }
            }
        }
        halves
    }

    pub(super) fn stamps(&self) -> Result<RecordBatch, Error> {
        joined(self.pieces.iter().map(|it| Ok(it.1.clone())))
    }

    /// Its rows, with the place of each BLOB's bytes.
    pub(crate) fn without_bytes(&self) -> Result<RecordBatch, Error> {
        joined(self.pieces.iter().map(|it| Ok(it.0.rows.clone())))
    }

    /// Its rows, with the bytes.
    pub(super) fn with_bytes(&self) -> Result<RecordBatch, Error> {
        joined(self.pieces.iter().map(|it| it.0.clone().with_bytes()))
    }

    /// Its pieces: rows with each BLOB's size, and the bytes of those column by column.
    pub fn pieces(
        &self,
    ) -> impl ExactSizeIterator<Item = (Result<RecordBatch, Error>, impl Iterator<Item = &Bytes>)>
    {
        self.pieces.iter().map(|(made, _)| (made.with_sizes(), made.bodies()))
    }
}

impl Calls {
    pub fn push(&mut self, made: &Made, stamps: &RecordBatch, batch_size: usize) {
        let mut start = 0;
        while start < stamps.num_rows() {
            let count = (stamps.num_rows() - start).min(batch_size - self.filling.rows);
            self.filling.push(made.slice(start, count), stamps.slice(start, count));
            start += count;
            if self.filling.rows == batch_size {
                self.close_last();
            }
        }
    }

    /// Waits for no more rows to fill the last call.
    pub fn close_last(&mut self) {
        if self.filling.rows > 0 {
            self.ready.push_back(std::mem::take(&mut self.filling));
        }
    }

    /// Sends the calls that there is room for in `memory`, and returns whether there is more.
    pub fn send(&mut self, worker: &Worker, one_at_a_time: bool, memory: u64) -> bool {
        let most = if one_at_a_time { 1 } else { CALLS_AHEAD };
        loop {
            let bytes: u64 = self.sent.iter().map(|call| call.bytes).sum();
            if self.sent.len() >= most || (self.sent.len() > 1 && bytes > memory) {
                return false;
            }
            let Some(call) = self.ready.pop_front().map(Arc::new) else { return true };
            self.sent.push_back(call.clone());
            // If the function has gone, its answers end.
            let _ = worker.calls.send(call);
        }
    }

    /// The call to which the next answer belongs.
    pub fn answered(&mut self) -> Option<Arc<Call>> {
        self.sent.pop_front()
    }

    /// Makes the halves of a call that has failed the next to be sent.
    pub fn split(&mut self, call: &Call) {
        call.halves().into_iter().rev().for_each(|half| self.ready.push_front(half));
    }

    /// The rows that have no answer yet.
    pub fn rows(&self) -> usize {
        let full = self.ready.iter().chain(self.sent.iter().map(|it| &**it));
        full.chain([&self.filling]).map(|it| it.rows).sum()
    }
}

/// There is at least one batch.
fn joined(batches: impl Iterator<Item = Result<RecordBatch, Error>>) -> Result<RecordBatch, Error> {
    let mut all = batches.collect::<Result<Vec<_>, _>>()?;
    Ok(if all.len() == 1 { all.remove(0) } else { concat_batches(all[0].schema_ref(), &all)? })
}

impl Worker {
    /// Also gives the other ends of its channels.
    pub fn new() -> (Self, mpsc::Receiver<Arc<Call>>, UnboundedSender<Answer>) {
        let ((calls, inbox), (outbox, answers)) = (mpsc::channel(), unbounded_channel());
        (Self { calls, answers }, inbox, outbox)
    }

    /// Runs `function` on a thread of its own, which ends with the job.
    pub(crate) fn on_thread(mut function: impl FnMut(&Call) -> Answer + Send + 'static) -> Self {
        let (worker, calls, answers) = Self::new();
        std::thread::spawn(move || {
            for call in calls {
                let answer = catch_unwind(AssertUnwindSafe(|| function(&call)));
                let answer = answer.unwrap_or_else(|_| Answer::Fatal("it panicked".into()));
                let is_last = matches!(answer, Answer::Fatal(_));
                if answers.send(answer).is_err() || is_last {
                    return;
                }
            }
        });
        worker
    }
}

impl Answer {
    /// An interrupt or a fault of this machine is no row's failure.
    pub(super) fn of_error(error: BoxError) -> Self {
        use io::ErrorKind::{Interrupted, OutOfMemory, StorageFull};
        let is_local = |cause: &(dyn std::error::Error + 'static)| {
            cause.is::<Cancelled>()
                || cause.is::<LocalFault>()
                || cause.is::<std::collections::TryReserveError>()
                || cause
                    .downcast_ref::<io::Error>()
                    .is_some_and(|it| matches!(it.kind(), Interrupted | OutOfMemory | StorageFull))
        };
        let mut causes =
            std::iter::successors(Some(&*error as &(dyn std::error::Error + 'static)), |it| {
                it.source()
            });
        if causes.any(is_local) { Self::Fatal(error) } else { Self::Failed(error.to_string()) }
    }
}
