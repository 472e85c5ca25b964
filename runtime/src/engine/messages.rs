//! What tasks and the coordinator tell each other.

use super::chain::{Ack, Barrier};

/// What a task tells the coordinator.
pub(crate) enum Event {
    Ack(Ack),
    /// A task's input has ended and its chain holds nothing unfinished.
    Drained,
}

/// What the coordinator tells a source's task.
pub(crate) enum Notice {
    Barrier(Barrier),
    Committed,
}
