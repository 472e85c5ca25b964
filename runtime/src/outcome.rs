//! How a job ends.

/// How a job ended without a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// All input was processed and committed.
    Finished,
    /// Finished work was committed, and the rest waits in the checkpoint.
    Stopped,
    /// Nothing after the last checkpoint was committed.
    Cancelled,
}
