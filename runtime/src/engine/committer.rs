//! A sink as the coordinator sees it.

use async_trait::async_trait;

use crate::state::Values;
use crate::{Recovery, TaskError};

/// A type-erased [`Sink`](crate::Sink), so that the coordinator can hold sinks of any type.
#[async_trait]
pub(crate) trait Committer: Send + Sync {
    fn name(&self) -> &str;
    async fn open(&self, recovery: Recovery) -> Result<(), TaskError>;
    /// Returns once a writer has opened since `open`.
    async fn writer_opened(&self);
    async fn save(&self, epoch: u64) -> Result<Values, TaskError>;
    async fn commit(&self, epoch: u64, sealed: &Values) -> Result<(), TaskError>;
}
