//! The trait for nodes that start a stream.

use std::any::TypeId;
use std::cell::Cell;

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::{SplitId, State, TaskContext, TaskError};

/// Produces records and can resume from a saved position.
///
/// The [crate's example](crate) implements one. To read partitions or files in several tasks, see
/// [`Job::parallel_source`](crate::Job::parallel_source).
#[async_trait]
pub trait Source: Send + 'static {
    /// The record type.
    type Item: Send + 'static;
    /// Where to go on after a restore.
    type Position: State;

    /// Moves to `position`, or to the beginning for a new job.
    ///
    /// It is called again after a restart, so it must reset all that [`Source::next`] changes.
    async fn open(
        &mut self,
        context: &TaskContext,
        position: Option<Self::Position>,
    ) -> Result<(), TaskError>;

    /// The next batch of records, or `None` at the end of input.
    ///
    /// It may sleep or wait for any time: checkpoints go on meanwhile, with the position from before
    /// the call. It must be cancel-safe, because a call is dropped to make way for
    /// [`Source::committed`], at most once for each batch.
    async fn next(&mut self) -> Result<Option<Vec<Self::Item>>, TaskError>;

    /// The position that covers exactly the records that [`Source::next`] has returned.
    fn position(&self) -> Self::Position;

    /// Called once every sink has committed the records up to `position`, so that the source can
    /// acknowledge them to where they came from. No restore goes back before that position.
    ///
    /// A crash can skip a call. The final call comes after the source's task has ended.
    fn committed<'life0, 'async_trait>(
        &'life0 mut self,
        _position: Self::Position,
    ) -> BoxFuture<'async_trait, Result<(), TaskError>>
    where
        'life0: 'async_trait,
    {
        // No `async fn`, so that this line runs before the first poll.
        DEFAULT_COMMITTED.set(Some(TypeId::of::<Self>()));
        Box::pin(async { Ok(()) })
    }

    /// The splits that this task reads, so that event time can wait for those that have given no
    /// record yet. For a [parallel source](crate::Job::parallel_source), the default is those in its
    /// position.
    fn splits(&self) -> Option<Vec<SplitId>> {
        None
    }

    /// Whether a dropped [`Source::next`] loses no time either, since its wait goes on in `self`.
    ///
    /// The task then drops the call at each checkpoint, and asks for the position only there, not
    /// before each batch. That suits a position that is costly to make, and a call that holds a
    /// lock or a connection which another node needs at a checkpoint.
    fn resumes_when_dropped(&self) -> bool {
        false
    }
}

thread_local! {
    /// The last source on which the trait's own [`Source::committed`] was called.
    static DEFAULT_COMMITTED: Cell<Option<TypeId>> = const { Cell::new(None) };
}

/// Whether the source implements [`Source::committed`]. None of that method's body runs.
pub(crate) fn acknowledges<S: Source>(source: &mut S) -> bool {
    DEFAULT_COMMITTED.set(None);
    drop(source.committed(source.position()));
    DEFAULT_COMMITTED.get() != Some(TypeId::of::<S>())
}
