//! The traits for nodes that publish a stream through a two-phase commit.

use async_trait::async_trait;

use crate::{Load, Saved, Snapshot, State, TaskContext, TaskError};

/// Publishes records exactly once.
///
/// Each task writes through its own [`SinkWriter`], which makes its output durable but invisible at
/// a checkpoint. The checkpoint names that output, and then the one `Sink` commits it.
#[async_trait]
pub trait Sink: Send + 'static {
    /// One task's writer.
    type Writer: SinkWriter;

    /// Connects to the destination, before the recovery commit and before any writer opens.
    ///
    /// Refuse a destination that holds an epoch of this commit user above [`Recovery::epoch`].
    /// It is called again after a restart.
    async fn open(&mut self, _recovery: &Recovery) -> Result<(), TaskError> {
        Ok(())
    }

    /// Opens the writer of one task, with what the writers saved in [`SinkWriter::seal`].
    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<Self::Writer, TaskError>;

    /// Saves the sink's own state, just before a checkpoint's barriers start.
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
/// A writer is dropped when its task ends. It may then delete what it has not sealed, but never
/// what it has: a checkpoint may name it.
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

    /// Called once when input has ended, however much the writer still holds. Work that waits for
    /// later input must go on without it now, or the task never becomes idle.
    fn end_of_input(&mut self) {}

    /// Completes output that the writer keeps open across checkpoints, once input has ended and
    /// the writer is idle. A [`SinkWriter::seal`] follows. A stop does not call it.
    async fn finish(&mut self) -> Result<(), TaskError> {
        Ok(())
    }
}

/// What a [`Sink`] needs to know about its earlier runs.
#[derive(Debug)]
pub struct Recovery {
    pub(crate) context: TaskContext,
    pub(crate) commit_user: String,
    pub(crate) lineage: Option<String>,
    pub(crate) epoch: u64,
    pub(crate) saved: Saved,
}

impl Recovery {
    /// The context in which commits run.
    pub fn context(&self) -> &TaskContext {
        &self.context
    }

    /// A name that is unique to this sink and this job's state, and stays the same across runs.
    /// It holds only ASCII letters, digits, `-`, `_` and `.`.
    pub fn commit_user(&self) -> &str {
        &self.commit_user
    }

    /// Whether `commit_user` is this sink in a job of the same [name](crate::JobBuilder::name)
    /// but with other state. Its commits mean that the job's state was lost.
    pub fn is_namesake(&self, commit_user: &str) -> bool {
        let related = self.lineage.as_ref().is_some_and(|start| commit_user.starts_with(start));
        related && commit_user != self.commit_user
    }

    /// The epoch of the last checkpoint, or 0 for a new job.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// What [`Sink::save`] put into that checkpoint.
    pub fn saved(&self) -> &Saved {
        &self.saved
    }
}
