//! The trait for nodes that start a stream.

use async_trait::async_trait;

use crate::{State, TaskContext, TaskError};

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
    /// It must be cancel-safe: the future is dropped whenever the task has other work, and must
    /// lose no record then.
    async fn next(&mut self) -> Result<Option<Vec<Self::Item>>, TaskError>;

    /// The position that covers exactly the records that [`Source::next`] has returned.
    fn position(&self) -> Self::Position;

    /// Called once every sink has committed the records up to `position`, so that the source can
    /// acknowledge them to where they came from. No restore goes back before that position.
    ///
    /// A crash can skip a call. The final call comes after the source's task has ended.
    async fn committed(&mut self, _position: Self::Position) -> Result<(), TaskError> {
        Ok(())
    }
}
