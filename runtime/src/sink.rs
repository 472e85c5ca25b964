//! The traits for nodes that publish a stream through a two-phase commit.

use async_trait::async_trait;

use crate::{Load, Recovery, Saved, Snapshot, State, Stream, TaskContext, TaskError};

/// What a stream of `T` can end in: any [`Sink`], or a sink that is made of several nodes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no sink for a stream of `{T}`",
    note = "convert the records first; `into_batches` turns a stream of structs into the Arrow batches that a table takes"
)]
pub trait IntoSink<T> {
    /// Adds its nodes to `stream`. Their names start with `name`.
    fn connect(self, name: &str, stream: Stream<T>);
}

/// Publishes records exactly once.
///
/// Each task writes through its own [`SinkWriter`], which makes its output durable but invisible at
/// a checkpoint. The checkpoint names that output, and then the one `Sink` commits it.
#[async_trait]
pub trait Sink: Send + 'static {
    /// One task's writer.
    type Writer: SinkWriter;

    /// Connects to the destination. It runs before a restored checkpoint is committed again, and
    /// before any writer opens.
    ///
    /// Return an error if the destination holds a commit by [`Recovery::commit_user`] with an epoch
    /// above [`Recovery::epoch`]: the job's state is then older than its output. This method is
    /// called again after a restart.
    async fn open(&mut self, _recovery: &Recovery) -> Result<(), TaskError> {
        Ok(())
    }

    /// Opens the writer of one task, with what the writers saved in [`SinkWriter::seal`].
    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<Self::Writer, TaskError>;

    /// Saves the sink's own state, just before a checkpoint's barriers start. A writer has opened
    /// by then.
    fn save(&mut self, _snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(())
    }

    /// Makes visible what all writers sealed for `epoch`, which may be nothing.
    ///
    /// It must be idempotent: after a crash or an error it is called again with the same arguments.
    async fn commit(
        &mut self,
        epoch: u64,
        sealed: Vec<<Self::Writer as SinkWriter>::Sealed>,
    ) -> Result<(), TaskError>;
}

/// One task's side of a [`Sink`].
///
/// A writer is dropped when its task ends. It may then delete unsealed output. It must never delete
/// sealed output, because a checkpoint may refer to it.
#[async_trait]
pub trait SinkWriter: Send + 'static {
    /// The record type.
    type In: Send + 'static;
    /// A piece of output that is durable and waits for its commit, such as a file's name.
    type Sealed: State;

    /// Writes or queues a batch. A checkpoint waits for this call.
    async fn write(&mut self, records: Vec<Self::In>) -> Result<(), TaskError>;

    /// Makes the output so far durable and returns it. Records that are taken in but not part of
    /// that output go into `unfinished`.
    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<Self::Sealed>, TaskError>;

    /// How much unfinished input the writer holds, as in [`Operator::load`](crate::Operator::load).
    fn load(&self) -> Load {
        Load::Idle
    }

    /// Waits until the load may have changed or [`SinkWriter::advance`] has something to do. It
    /// must be cancel-safe.
    async fn ready(&mut self) {
        std::future::pending().await
    }

    /// Handles the results of background work.
    async fn advance(&mut self) -> Result<(), TaskError> {
        Ok(())
    }

    /// Called once when input has ended, even if the writer still holds records. Any work that is
    /// waiting for more input must proceed now, or the task never becomes idle.
    fn end_of_input(&mut self) {}

    /// Completes output that the writer keeps open across checkpoints, once input has ended and
    /// the writer is idle. A [`SinkWriter::seal`] follows. A stop does not call it.
    async fn finish(&mut self) -> Result<(), TaskError> {
        Ok(())
    }
}
