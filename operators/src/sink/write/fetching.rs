//! One row's way from the queue to the appender.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blobflow_runtime::TaskError;
use crossbeam_channel::Sender;
use tokio::sync::{Notify, mpsc, oneshot};

use super::appender::{Order, ReadyRow, Ticket};
use super::segment::Payload;
use crate::blob::BlobValue;
use crate::fetch::rows::{Body, Element, Failure, Fetching, Origin, admit, fetch_row};
use crate::fetch::{Admitted, Outcome, Session};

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
    pub session: Session,
    pub backlog: Arc<Backlog>,
    pub appender: Sender<Order>,
    pub wants_sha256: bool,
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

        let bytes = values.iter().flat_map(BlobValue::elements).map(Body::len).sum();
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
