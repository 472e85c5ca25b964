//! What tasks, the coordinator and the handle tell each other.

use tokio::sync::oneshot;

use super::chain::{Ack, Barrier};

/// What a task tells the coordinator.
pub(crate) enum Event {
    Ack(Ack),
    /// A task's input has ended and its chain holds nothing unfinished.
    Drained,
}

/// What the handle asks for.
#[derive(Debug)]
pub(crate) enum Command {
    Checkpoint(oneshot::Sender<u64>),
}

/// What the coordinator tells a source's task.
pub(crate) enum Notice {
    Barrier(Barrier),
    Committed,
}
