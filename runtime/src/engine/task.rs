//! The loop that every task runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;

use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::chain::{Ack, Barrier, Step};
use super::messages::Event;
use super::scope::TaskScope;
use crate::error::panic_cause;
use crate::meter::{Activity, Meter};
use crate::{TaskError, Watermark};

pub(crate) enum Element<T> {
    Records(Vec<T>),
    Watermark(Watermark),
    Barrier(Barrier),
    End,
    /// For a source only: the last barrier's checkpoint is committed.
    Committed,
}

/// Where a task's elements come from: a source, or the channels of an exchange.
pub(crate) trait Input<T>: Send + 'static {
    /// The next element. If `has_room` is false, the input must apply backpressure upstream. It
    /// must be cancel-safe.
    fn next(
        &mut self,
        has_room: bool,
    ) -> impl Future<Output = Result<Element<T>, TaskError>> + Send;

    fn open(&mut self) -> impl Future<Output = Result<(), TaskError>> + Send {
        async { Ok(()) }
    }

    fn committed(&mut self) -> impl Future<Output = Result<(), TaskError>> + Send {
        async { Ok(()) }
    }

    fn save(&mut self, _epoch: u64, _ack: &mut Ack) -> Result<(), TaskError> {
        Ok(())
    }
}

pub(crate) async fn run<T: Send + 'static>(
    scope: Arc<TaskScope>,
    reader: TaskTrackerToken,
    mut input: impl Input<T>,
    mut chain: Box<dyn Step<T>>,
    events: mpsc::UnboundedSender<Event>,
) {
    // Boxed, so that the guard is not compiled for each record type.
    let work: BoxFuture<_> = Box::pin(drive(&mut input, &mut *chain, &scope.meter, &events));
    let last_ack = scope.guard(work).await;
    scope.meter.switch(None);
    // Drop the nodes only after the task's result is recorded. Dropping one can close channels and
    // cancel tokens, and the errors that this causes must not hide the real one.
    scope.token.cancel();
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| drop((input, chain)))) {
        scope.fail(panic_cause(panic));
    }
    drop(reader);
    end(&scope, last_ack, &events).await;
}

async fn end(scope: &TaskScope, last_ack: Option<Ack>, events: &mpsc::UnboundedSender<Event>) {
    if last_ack.is_some() {
        // Records that are still in a channel may name this task's spill files.
        let attempt = &scope.attempt;
        attempt.readers.close();
        attempt.token.run_until_cancelled(attempt.readers.wait()).await;
    }
    scope.clean_up().await;
    // Acknowledge the last barrier only after the clean-up, so that a failed clean-up prevents the
    // last commit.
    if let Some(ack) = last_ack {
        let _ = events.send(Event::Ack(ack));
    }
}

/// Returns the acknowledgement of the last barrier.
async fn drive<T: Send + 'static>(
    input: &mut impl Input<T>,
    chain: &mut (dyn Step<T> + 'static),
    meter: &Meter,
    events: &mpsc::UnboundedSender<Event>,
) -> Result<Ack, TaskError> {
    // Sending fails only once the coordinator has abandoned the attempt.
    let tell = |event| drop(events.send(event));
    input.open().await?;
    chain.open().await?;
    meter.switch(Some(Activity::Waiting));
    let (mut ended, mut drained) = (false, false);
    loop {
        let has_room = !chain.is_full();
        let element = tokio::select! {
            element = input.next(has_room) => Some(element?),
            () = chain.ready() => None,
        };
        let took_records = matches!(element, Some(Element::Records(_) | Element::Watermark(_)));
        match element {
            None => chain.advance().await?,
            Some(Element::Records(records)) => chain.push_any(records).await?,
            Some(Element::Watermark(watermark)) => {
                meter.edit(|task| task.watermark = watermark);
                chain.watermark(watermark).await?;
            }
            Some(Element::End) => ended = true,
            Some(Element::Committed) => input.committed().await?,
            Some(Element::Barrier(barrier)) => {
                let mut ack = Ack::new();
                input.save(barrier.epoch, &mut ack)?;
                chain.barrier(barrier, &mut ack).await?;
                meter.edit(|task| task.state_bytes = ack.iter().map(|it| it.state.size()).sum());
                if barrier.last {
                    return Ok(ack);
                }
                tell(Event::Ack(ack));
            }
        }
        if ended && !drained && chain.drain().await? {
            drained = true;
            tell(Event::Drained);
        }
        meter.switch(Some(Activity::Waiting));
        // Yield on every turn, or a chain that never waits would miss its cancellation and starve
        // other tasks.
        if took_records { requeue().await } else { tokio::task::yield_now().await }
    }
}

/// Yields in a way that lets an idle thread take this task over.
///
/// When a task sends a batch, Tokio puts the woken receiver in the current thread's LIFO slot, from
/// which no other thread can steal it. `yield_now` would keep the sender on this thread too, so the
/// two would share one core.
async fn requeue() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
