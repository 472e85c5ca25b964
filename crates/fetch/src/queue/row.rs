//! Fetches all the elements of one row, and delivers the row.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use blobflow_blob::BlobValue;
use blobflow_runtime::TaskError;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::coop::has_budget_remaining;

use super::element::{Body, Element, Failure};
use super::fetcher::{Admitted, Location, Outcome, Session};
use super::guards::Guards;
use crate::backlog::Backlog;

/// How many elements of one row are fetched at once. It exceeds the outage guard's window of 1,000, so
/// that even one huge row can confirm an outage while its failed elements are held.
const ELEMENTS_AT_ONCE: usize = 2048;

/// A row whose elements are all fetched or NULL.
pub struct FetchedRow<T> {
    /// The ticket that the caller gave the `Row`.
    pub ticket: T,
    /// In the order and shape of the row's values.
    pub values: Vec<BlobValue<Body>>,
    /// The size of its bodies, which is added to the queue's `Backlog`.
    pub bytes: u64,
}

/// What a queue tells its owner, from any thread.
pub enum Event<T> {
    /// Use the row, and then call `RowQueue::finish`.
    Fetched(FetchedRow<T>),
    /// A failed row is held back during a suspected outage, which frees its place. Call `RowQueue::start_rows`.
    MadeRoom,
}

/// How a [`RowQueue`](crate::RowQueue) works.
pub struct QueueSettings {
    /// Rows that may be started and not finished. Set it far above the concurrency, so that rows
    /// for idle hosts can overtake those that wait for a busy one.
    pub most_started: usize,
    /// The queue is full at this many rows, started or not.
    pub most_rows: usize,
    /// Pauses requests while the owner has many delivered bytes left to write. An owner that holds
    /// rows until another arrives, as for ordering, would deadlock and must not set it.
    pub backlog: Option<Arc<Backlog>>,
    /// Computes each body's SHA-256.
    pub wants_sha256: bool,
    /// Notes where each request's redirects have led.
    pub wants_final_url: bool,
    /// Fetches one row at a time, and delivers it before its bodies, which stream in afterwards.
    pub is_direct: bool,
    /// Looked at as each fetch starts.
    pub guards: Arc<Guards>,
}

impl QueueSettings {
    /// Staged fetching with no backlog, for up to `rows` rows.
    pub fn with_room_for(rows: usize) -> Self {
        Self {
            most_started: rows,
            most_rows: rows,
            backlog: None,
            wants_sha256: false,
            wants_final_url: false,
            is_direct: false,
            guards: Arc::default(),
        }
    }
}

/// Keeps the rows of one key in order: a row is delivered after `after` fires, and then fires `done`.
pub(crate) struct KeyTurn {
    pub after: Option<oneshot::Receiver<()>>,
    pub done: oneshot::Sender<()>,
}

pub(crate) struct StartedRow<T> {
    pub ticket: T,
    pub values: Vec<BlobValue<Element>>,
    pub turn: Option<KeyTurn>,
}

/// What the rows of one queue share.
pub(crate) struct RowFetcher<T> {
    pub session: Session,
    pub settings: QueueSettings,
    pub deliver: Arc<dyn Fn(Event<T>) + Send + Sync>,
}

impl<T> RowFetcher<T> {
    /// Delivers the row once all its bodies are staged.
    pub async fn stage(&self, row: StartedRow<T>) -> Result<(), TaskError> {
        let StartedRow { ticket, mut values, turn } = row;
        let is_single = matches!(values[..], [BlobValue::Scalar(_)]);
        let values = match values.pop_if(|_| is_single) {
            Some(BlobValue::Scalar(element)) => vec![BlobValue::Scalar(self.fetch(element).await?)],
            // Boxed to keep this future small, since thousands of them exist at once.
            _ => Box::pin(self.fetch_all(values)).await?,
        };
        let (after, done) = turn.map(|turn| (turn.after, turn.done)).unzip();
        // If the key's previous row was dropped, the task is already failing.
        if let Some(after) = after.flatten()
            && after.await.is_err()
        {
            return Ok(());
        }
        let bytes = values.iter().flat_map(BlobValue::elements).map(Body::size).sum();
        self.settings.backlog.iter().for_each(|backlog| backlog.add(bytes));
        (self.deliver)(Event::Fetched(FetchedRow { ticket, values, bytes }));
        done.map(|done| done.send(()));
        Ok(())
    }

    /// Delivers the row at once, and then sends its bodies one after another.
    pub async fn stream(
        self: Arc<Self>,
        ticket: T,
        values: Vec<BlobValue<Element>>,
    ) -> Result<(), TaskError> {
        let mut downloads = Vec::new();
        let mut pipe = |element: Element| match element.settled() {
            Some(body) => body,
            None => {
                let ((chunks, arriving), (end, ending)) = (mpsc::channel(8), oneshot::channel());
                downloads.push((element, chunks, end));
                Body::Streamed(arriving, ending)
            }
        };
        let values = values.into_iter().map(|value| value.map(&mut pipe)).collect();
        (self.deliver)(Event::Fetched(FetchedRow { ticket, values, bytes: 0 }));
        for (mut element, chunks, end) in downloads {
            let label = element.label.take();
            let outcome = self.admit(element).await?.stream(chunks.clone()).await;
            if chunks.is_closed() {
                // The receiver failed, and its error is the cause.
                return Ok(());
            }
            let _ = end.send(match outcome? {
                Outcome::Body(_) => None,
                Outcome::Null(error) => Some(Failure::new(label.as_deref(), &error)),
            });
        }
        Ok(())
    }

    async fn fetch_all(
        &self,
        values: Vec<BlobValue<Element>>,
    ) -> Result<Vec<BlobValue<Body>>, TaskError> {
        let mut elements = Vec::new();
        let shapes: Vec<_> =
            values.into_iter().map(|value| value.map(|it| elements.push(it))).collect();
        let fetch = |(nth, element)| {
            in_turn(async move { self.fetch(element).await.map(|body| (nth, body)) })
        };
        let fetches = stream::iter(elements.into_iter().enumerate()).map(fetch);
        let mut bodies: Vec<_> = fetches.buffer_unordered(ELEMENTS_AT_ONCE).try_collect().await?;
        bodies.sort_unstable_by_key(|(nth, _)| *nth);
        let mut bodies = bodies.into_iter().map(|(_, body)| body);
        Ok(shapes.into_iter().map(|shape| shape.filter_map(|_, ()| bodies.next())).collect())
    }

    async fn fetch(&self, mut element: Element) -> Result<Body, TaskError> {
        if let Some(body) = element.settled() {
            return Ok(body);
        }
        let label = element.label.take();
        let staging = self.admit(element).await?.stage();
        Ok(match staging.await? {
            Outcome::Body(staged) => Body::Staged(staged),
            Outcome::Null(error) => Body::Null(Failure::new(label.as_deref(), &error)),
        })
    }

    /// Waits for the element's slots, and then for room for its body.
    async fn admit(&self, element: Element) -> Result<Admitted, TaskError> {
        let QueueSettings { guards, backlog, wants_sha256, .. } = &self.settings;
        if guards.is_public() {
            self.session.refuse_private_addresses();
        }
        if let Some(objection) = guards.objection(&element) {
            return Ok(self.session.admit(Location::Barred(objection.into())).await?);
        }
        let is_input = matches!(element.location, Location::Input(_));
        let mut admitted = self.session.admit(element.location).await?;
        admitted.inputs = is_input.then(|| guards.inputs.clone().into());
        admitted.wants_final_url = self.settings.wants_final_url;
        if let Some(takedowns) = guards.takedowns().filter(|takedowns| takedowns.has_bodies()) {
            admitted = admitted.unless_taken_down(takedowns);
        }
        if let Some(digest) = element.digest {
            admitted = admitted.expect_digest(&digest);
        }
        if let Some(call) = element.transform {
            admitted = Box::pin(admitted.with_transform(*call)).await;
        }
        if let Some(backlog) = backlog {
            self.session.metrics().backed_up.during(pin!(backlog.room())).await;
        }
        Ok(if *wants_sha256 { admitted.with_sha256() } else { admitted })
    }
}

/// Makes `FuturesUnordered` yield once tokio's budget for the task is spent. It would otherwise
/// poll every ready future in vain, which takes quadratic time.
pub(crate) async fn in_turn<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        if has_budget_remaining() {
            return work.as_mut().poll(context);
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
