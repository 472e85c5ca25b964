//! One row's way from the queue to the appender.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use blobflow_runtime::TaskError;
use crossbeam_channel::Sender;
use tokio::sync::{Notify, mpsc, oneshot};

use super::appender::{Order, ReadyRow, Report, Ticket};
use super::segment::Payload;
use crate::blob::BlobValue;
use crate::fetch::rows::{Body, Element, Failure, Fetching, Origin, admit, fetch_row};
use crate::fetch::{Admitted, Fetcher, Outcome, Session};

/// With nothing in flight for this long, no verdict on an outage is coming.
const LULL: Duration = Duration::from_millis(500);

/// The bytes that are fetched and wait for the disk. New requests wait while there are many, since
/// their bodies would only spill and be written twice.
pub(super) struct Backlog {
    bytes: AtomicU64,
    limit: u64,
    shrunk: Notify,
}

impl Backlog {
    pub(super) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicU64::new(0), limit, shrunk: Notify::new() })
    }

    pub(super) fn remove(&self, bytes: u64) {
        if self.bytes.fetch_sub(bytes, Ordering::AcqRel) > self.limit {
            self.shrunk.notify_waiters();
        }
    }

    pub(super) fn is_small(&self) -> bool {
        !self.is_worth_releasing(self.bytes.load(Ordering::Acquire))
    }

    pub(super) fn is_worth_releasing(&self, bytes: u64) -> bool {
        bytes > self.limit / 4
    }

    async fn room(&self) {
        while self.bytes.load(Ordering::Acquire) > self.limit {
            let shrunk = self.shrunk.notified();
            if self.bytes.load(Ordering::Acquire) > self.limit {
                shrunk.await;
            }
        }
    }
}

/// A row's place among those of its primary key.
pub(super) struct Turn {
    pub after: Option<oneshot::Receiver<()>>,
    pub done: oneshot::Sender<()>,
}

pub(super) struct StartedRow {
    pub ticket: Ticket,
    pub values: Vec<BlobValue<Element>>,
    pub turn: Option<Turn>,
}

/// What a lane's rows share.
pub(super) struct RowFetcher {
    pub fetcher: Fetcher,
    pub session: Session,
    pub backlog: Arc<Backlog>,
    pub appender: Sender<Order>,
    pub wants_sha256: bool,
    /// Rows that have started and still wait for a body.
    pub fetching: AtomicUsize,
    /// Failed rows that wait for the verdict on an outage. They leave room for the rows that give it.
    pub sitting_out: AtomicUsize,
    pub lane: mpsc::UnboundedSender<Report>,
}

impl Fetching for RowFetcher {
    fn session(&self) -> &Session {
        &self.session
    }

    async fn before_request(&self, admitted: Admitted) -> Admitted {
        self.backlog.room().await;
        if self.wants_sha256 { admitted.with_sha256() } else { admitted }
    }
}

impl RowFetcher {
    pub(super) async fn stage(&self, row: StartedRow) -> Result<(), TaskError> {
        let StartedRow { ticket, values, turn } = row;
        let values = fetch_row(self, values).await?;
        self.fetching.fetch_sub(1, Ordering::AcqRel);
        let bodies = || values.iter().flat_map(BlobValue::elements);
        let bytes = bodies().map(Body::len).sum();
        if bodies().any(|body| matches!(body, Body::Null(failure) if !failure.is_missing)) {
            Box::pin(self.sit_out_outage()).await;
        }
        let (after, done) = turn.map(|turn| (turn.after, turn.done)).unzip();
        // A row before this one that never finished has ended the task.
        if let Some(after) = after.flatten()
            && after.await.is_err()
        {
            return Ok(());
        }
        self.backlog.bytes.fetch_add(bytes, Ordering::AcqRel);
        let values = values.into_iter().map(|value| value.map(Payload::Ready)).collect();
        self.send(ReadyRow { ticket, values, bytes });
        done.map(|done| done.send(()));
        Ok(())
    }

    /// While nearly every fetch fails, a NULL stays an unfinished row. If the failure ratio then
    /// stops the job, the next run fetches it again.
    async fn sit_out_outage(&self) {
        if !self.fetcher.suspects_outage() {
            return;
        }
        self.sitting_out.fetch_add(1, Ordering::AcqRel);
        // The lane is gone only if the task has ended.
        let _ = self.lane.send(Report::MadeRoom);
        let mut last_busy = Instant::now();
        while self.fetcher.suspects_outage() && last_busy.elapsed() < LULL {
            tokio::time::sleep(LULL / 20).await;
            if self.fetching.load(Ordering::Acquire) > 0 {
                last_busy = Instant::now();
            }
        }
        self.sitting_out.fetch_sub(1, Ordering::AcqRel);
    }

    /// Direct staging. The lane runs one such row at a time.
    pub(super) async fn stream(
        self: Arc<Self>,
        ticket: Ticket,
        values: Vec<BlobValue<Element>>,
    ) -> Result<(), TaskError> {
        let mut downloads = Vec::new();
        let mut pipe = |element: Element| match element.origin {
            Origin::Inline(bytes) => Payload::Ready(Body::Inline(bytes)),
            Origin::Remote(location) => {
                let ((chunks, arriving), (end, ending)) = (mpsc::channel(8), oneshot::channel());
                downloads.push((location, element.digest, element.label, chunks, end));
                Payload::Streamed(arriving, ending)
            }
        };
        let values = values.into_iter().map(|value| value.map(&mut pipe)).collect();
        self.send(ReadyRow { ticket, values, bytes: 0 });
        for (location, digest, label, chunks, end) in downloads {
            let outcome = admit(&*self, location, digest).await?.stream(chunks.clone()).await;
            if chunks.is_closed() {
                // The appender failed, and its error is the cause.
                return Ok(());
            }
            let _ = end.send(match outcome? {
                Outcome::Body(_) => None,
                Outcome::Null(error) => Some(Failure::new(label.as_deref(), &error)),
            });
        }
        Ok(())
    }

    fn send(&self, row: ReadyRow) {
        // An appender that is gone reports its own failure.
        let _ = self.appender.send(Order::Append(row));
    }
}
