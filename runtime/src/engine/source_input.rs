//! Reads a source in its task, and takes checkpoints while the source waits.

use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures::future::BoxFuture;
use tokio::sync::mpsc;

use super::chain::{Ack, Node, NodeAck};
use super::messages::Notice;
use super::task::{Element, Input};
use crate::meter::Activity;
use crate::source::acknowledges;
use crate::state::Values;
use crate::{Cancelled, Snapshot, Source, SplitId, TaskContext, TaskError, lock};

/// How a source's positions are shared among its tasks.
pub(crate) struct Positions<P> {
    /// Makes a task's position from those that all tasks saved, of which there is at least one.
    pub restore: fn(Vec<P>, &TaskContext) -> Result<P, TaskError>,
    /// Fails if the task must not save this position.
    pub check: fn(&P, &TaskContext) -> Result<(), TaskError>,
    pub splits: Option<SplitsIn<P>>,
}

type SplitsIn<P> = fn(&P) -> Vec<SplitId>;

impl<P> Positions<P> {
    pub(crate) const OF_ONE_TASK: Self = Self {
        restore: |saved, _| match <[P; 1]>::try_from(saved) {
            Ok([position]) => Ok(position),
            Err(_) => Err(TaskError::failed(
                "the source last ran as several tasks; add it with `Job::parallel_source`",
            )),
        },
        check: |_, _| Ok(()),
        splits: None,
    };
}

/// One task's source, which outlives the attempts that run it.
pub(crate) struct SourceSlot<S: Source> {
    /// A call of `next` holds the lock until it returns or is dropped.
    source: tokio::sync::Mutex<S>,
    positions: Arc<Positions<S::Position>>,
    /// Its position in the last checkpoint, until it has heard that this is committed.
    saved: Mutex<Option<S::Position>>,
}

type Batch<S> = Result<Option<Vec<<S as Source>::Item>>, TaskError>;

impl<S: Source> SourceSlot<S> {
    pub(crate) fn new(source: S, positions: Arc<Positions<S::Position>>) -> Arc<Self> {
        Arc::new(Self { source: source.into(), positions, saved: Mutex::default() })
    }

    pub(crate) async fn committed(&self) -> Result<(), TaskError> {
        let Some(position) = lock(&self.saved).take() else { return Ok(()) };
        self.source.lock().await.committed(position).await
    }

    fn position(&self) -> S::Position {
        self.source.try_lock().expect("no call is under way").position()
    }

    fn note_splits(&self, source: &S, context: &TaskContext) {
        let in_position = || self.positions.splits.map(|splits| splits(&source.position()));
        *lock(&context.scope().splits) = source.splits().or_else(in_position).map(Arc::from);
    }

    async fn next(self: Arc<Self>, context: TaskContext) -> Batch<S> {
        let mut source = self.source.lock().await;
        // For the conformance suite: drops the call at its first wait, then at its second, and so on.
        let mut waits = 1;
        while context.fail_point("source.drop_next").is_err() {
            let (mut call, mut left) = (source.next(), waits);
            let attempt = poll_fn(|task| {
                left -= 1;
                match call.as_mut().poll(task) {
                    Poll::Pending if left == 0 => Poll::Ready(None),
                    other => other.map(Some),
                }
            });
            if let Some(batch) = attempt.await {
                return batch;
            }
            waits += 1 + waits / 8;
        }
        source.next().await
    }
}

/// A call of `next` that has not returned.
struct Call<S: Source> {
    batch: BoxFuture<'static, Batch<S>>,
    before: Before<S::Position>,
}

/// The source's position when a call began.
enum Before<P> {
    /// The call gets dropped instead.
    NotTaken,
    Taken(P),
    Saved(Values),
}

pub(crate) struct SourceInput<S: Source> {
    node: Node,
    slot: Arc<SourceSlot<S>>,
    notices: mpsc::UnboundedReceiver<Notice>,
    call: Option<Call<S>>,
    ended: bool,
    resumes_when_dropped: bool,
    acknowledges: bool,
    /// Whether the source has been restored or has given a batch since the last checkpoint.
    has_moved: bool,
    /// Whether that held when the last checkpoint was taken.
    had_moved: bool,
    has_given_records: bool,
}

impl<S: Source> SourceInput<S> {
    pub(crate) fn new(
        node: Node,
        slot: Arc<SourceSlot<S>>,
        notices: mpsc::UnboundedReceiver<Notice>,
    ) -> Self {
        Self {
            node,
            slot,
            notices,
            call: None,
            ended: false,
            resumes_when_dropped: false,
            acknowledges: false,
            has_moved: false,
            had_moved: false,
            has_given_records: false,
        }
    }
}

impl<S: Source> Input<S::Item> for SourceInput<S> {
    async fn open(&mut self) -> Result<(), TaskError> {
        let saved = Some(self.node.saved.take().all()?).filter(|saved| !saved.is_empty());
        let restore = self.slot.positions.restore;
        let position = saved.map(|saved| restore(saved, &self.node.context)).transpose()?;
        self.has_moved = position.is_some();
        let mut source = self.slot.source.lock().await;
        source.open(&self.node.context, position).await?;
        self.slot.note_splits(&source, &self.node.context);
        self.resumes_when_dropped = source.resumes_when_dropped();
        self.acknowledges = self.resumes_when_dropped || acknowledges(&mut *source);
        Ok(())
    }

    async fn next(&mut self, has_room: bool) -> Result<Element<S::Item>, TaskError> {
        let batch = poll_fn(|task| {
            self.node.meter.enter();
            let call = self.call.get_or_insert_with(|| Call {
                before: match self.resumes_when_dropped {
                    true => Before::NotTaken,
                    false => Before::Taken(self.slot.position()),
                },
                batch: Box::pin(self.slot.clone().next(self.node.context.clone())),
            });
            let batch = call.batch.as_mut().poll(task);
            self.node.meter.task.switch(Some(Activity::Waiting));
            batch
        });
        tokio::select! {
            biased;
            notice = self.notices.recv() => {
                self.call.take_if(|_| self.resumes_when_dropped);
                Ok(match notice.ok_or(Cancelled)? {
                    Notice::Barrier(barrier) => Element::Barrier(barrier),
                    Notice::Committed => Element::Committed,
                })
            }
            records = batch, if has_room && !self.ended => {
                self.call = None;
                let records = records?;
                if self.node.context.scope().wants_splits.load(Ordering::Relaxed)
                    && let Ok(source) = self.slot.source.try_lock()
                {
                    self.slot.note_splits(&source, &self.node.context);
                }
                let count = records.as_ref().map_or(0, Vec::len);
                (self.ended, self.has_moved) = (records.is_none(), true);
                self.has_given_records |= count > 0;
                self.node.records.add(count as u64);
                Ok(records.map_or(Element::End, Element::Records))
            }
        }
    }

    async fn committed(&mut self) -> Result<(), TaskError> {
        if self.call.is_some() && !(self.acknowledges && self.had_moved) {
            return Ok(());
        }
        self.call = None;
        self.slot.committed().await
    }

    fn save(&mut self, epoch: u64, ack: &mut Ack) -> Result<(), TaskError> {
        let mut snapshot = Snapshot::new(epoch);
        let before =
            self.call.as_mut().map(|call| std::mem::replace(&mut call.before, Before::NotTaken));
        let mut put = |position| {
            (self.slot.positions.check)(&position, &self.node.context)?;
            Ok::<_, TaskError>(snapshot.put(lock(&self.slot.saved).insert(position))?)
        };
        match before {
            Some(Before::Saved(values)) => snapshot.values = values,
            Some(Before::Taken(position)) => put(position)?,
            _ => put(self.slot.position())?,
        }
        if let Some(call) = &mut self.call {
            call.before = Before::Saved(snapshot.values.clone());
        }
        self.had_moved = std::mem::take(&mut self.has_moved);
        ack.push(NodeAck {
            has_new_records: self.has_given_records,
            ..self.node.ack(snapshot, Values::default())?
        });
        Ok(())
    }
}
