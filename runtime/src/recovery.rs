//! What a sink learns of its earlier runs when it opens.

use crate::{Saved, TaskContext};

/// What a [`Sink`](crate::Sink) needs to know about its earlier runs.
#[derive(Clone, Debug)]
pub struct Recovery {
    pub(crate) context: TaskContext,
    pub(crate) commit_user: String,
    pub(crate) lineage: Option<String>,
    pub(crate) attempt: u32,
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

    /// Whether `commit_user` belongs to this sink in a job with the same
    /// [name](crate::JobBuilder::name) but different state. If the destination holds commits by
    /// such a user, this job's state was lost.
    pub fn is_namesake(&self, commit_user: &str) -> bool {
        let related = self.lineage.as_ref().is_some_and(|start| commit_user.starts_with(start));
        related && commit_user != self.commit_user
    }

    /// A random id that changes with every run and restart.
    #[doc(hidden)]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The epoch of the last checkpoint, or 0 for a new job.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// What [`Sink::save`](crate::Sink::save) put into that checkpoint.
    pub fn saved(&self) -> &Saved {
        &self.saved
    }
}
