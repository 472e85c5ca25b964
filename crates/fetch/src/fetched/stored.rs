//! Transforms bodies that are stored already, within a memory budget as fetched ones are.

use std::sync::Arc;

use blobflow_runtime::{TaskContext, TaskError};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use tokio::sync::Semaphore;

use crate::base::{Fault, LocalFault, MOST_SPILL_WRITES};
use crate::queue::{Element, Failure};
use crate::setting::JOB_MEMORY;
use crate::staging::{Budget, Stage, Staged, StagingArea, Traits, check_size};
use crate::transform::TransformPool;

/// Runs one task's transforms. Bodies and results that do not fit go to its spill directory.
pub struct Transformer {
    pool: TransformPool,
    staging: StagingArea,
}

impl Transformer {
    /// Keeps to `memory` bytes.
    pub fn new(memory: u64, context: &TaskContext) -> Self {
        let (budget, writes) = (Budget::new(memory), Arc::new(Semaphore::new(MOST_SPILL_WRITES)));
        let pool = TransformPool::new(memory, &budget);
        Self { pool, staging: StagingArea::new(context, budget, u64::MAX, writes) }
    }

    /// Passes a body of `len` bytes through the element's transform.
    pub async fn run(
        &self,
        mut element: Element,
        len: u64,
        mut chunks: impl Stream<Item = Result<Bytes, TaskError>> + Unpin,
    ) -> Result<Result<Staged, Failure>, TaskError> {
        let (call, mut unread) = (element.transform.take(), None);
        let transformed = async {
            if let Some(call) = &call {
                check_size(len, call.transform.largest_input())?;
                self.pool.memory.check(len)?;
            }
            let mut stage = Stage::new(&self.staging);
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|error| unread = Some(error));
                stage.push(chunk.map_err(|()| Fault::Cancelled)?, Some(len)).await?;
            }
            let body = stage.finish(len, Traits::default()).await?;
            let Some(call) = call else { return Ok(body) };
            let charged = body.charged();
            self.staging.fit(self.pool.run(*call, body).await?, charged).await
        };
        match transformed.await {
            Ok(body) => Ok(Ok(body)),
            // Nothing would come back for a row that was skipped.
            Err(Fault::Link(error)) if error.is_over_budget() => {
                let remedy = format!("Raise {JOB_MEMORY}, and run it again");
                Err(LocalFault::new("transform a BLOB", error, remedy).into())
            }
            Err(Fault::Link(error)) => Ok(Err(element.failure(&error))),
            Err(Fault::Local(fault)) => Err(fault.into()),
            Err(Fault::Cancelled) => Err(unread.unwrap_or(TaskError::Cancelled)),
        }
    }
}
