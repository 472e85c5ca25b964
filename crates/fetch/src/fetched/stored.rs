//! Transforms bodies that are stored already, within a memory budget as fetched ones are.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::Field;
use blobflow_blob::{BlobValue, SideColumn};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::order::derive_seed;
use blobflow_runtime::{BoxError, TaskContext, TaskError};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use tokio::sync::Semaphore;

use super::{Facts, FetchedColumn};
use crate::base::{Fault, LinkError, LocalFault, MOST_SPILL_WRITES};
use crate::queue::{Element, Failure};
use crate::setting::JOB_MEMORY;
use crate::staging::{Budget, Stage, Staged, StagingArea, Traits, check_size};
use crate::transform::{TransformPool, WorkingMemory};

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
                self.pool.memory.check(call.memory_for(len))?;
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
            Err(Fault::Link(error)) => Ok(Err(failure_of(&element, error)?)),
            Err(Fault::Local(fault)) => Err(fault.into()),
            Err(Fault::Cancelled) => Err(unread.unwrap_or(TaskError::Cancelled)),
        }
    }
}

/// Too little memory is no fault of the element, and nothing would come back for a skipped row.
fn failure_of(element: &Element, error: LinkError) -> Result<Failure, LocalFault> {
    if !error.is_over_budget() {
        return Ok(element.failure(&error));
    }
    Err(LocalFault::new("transform a BLOB", error, format!("Raise {JOB_MEMORY}, and run it again")))
}

impl FetchedColumn {
    /// Replaces each of `values`, which belong to `rows`, with its transformed one. Each row has one
    /// of the `seeds`. It blocks.
    pub fn transform_in_place(
        &self,
        rows: &RecordBatch,
        values: &mut [BlobValue],
        seeds: impl Iterator<Item = u64>,
        memory: &WorkingMemory,
    ) -> Result<Vec<Facts>, BoxError> {
        let mut all = Vec::with_capacity(values.len());
        for ((mut elements, value), seed) in self.elements(rows)?.into_iter().zip(values).zip(seeds)
        {
            let (mut facts, mut results) = (Facts::default(), Vec::new());
            for ((position, element), (_, bytes)) in
                elements.positions_mut().zip(value.positions_mut())
            {
                let Some(mut call) = element.transform.take() else { continue };
                call.seed = derive_seed(seed, position as u64);
                results.push(match call.run(std::mem::take(bytes), memory)? {
                    Ok((output, values)) => {
                        *facts.size.get_or_insert(0) += output.len() as u64;
                        *bytes = output;
                        Some(values)
                    }
                    Err(error) => {
                        facts.failures.push(failure_of(element, error)?);
                        None
                    }
                });
            }
            let mut is_kept = results.iter().map(Option::is_some);
            *value = value.clone().filter_map(|_, bytes| is_kept.next()?.then_some(bytes));
            let mut results = results.into_iter();
            facts.transformed = Some(elements.filter_map(|_, _| results.next()?).into());
            all.push(facts);
        }
        Ok(all)
    }

    /// Updates the columns in `record` that describe a stored column after its transform, and adds
    /// the transform's own.
    pub fn describe_in(
        &self,
        record: &mut Vec<(Field, ArrayRef)>,
        rows: &[Facts],
    ) -> Result<(), ColumnError> {
        let mut described = self.describe(rows)?;
        // The transform's own columns come before a new error column.
        described.rotate_left(2);
        for (field, values) in described {
            match record.iter_mut().find(|it| column::is_same(it.0.name(), field.name())) {
                Some(known) if field == self.error_field() => {
                    *known = (field, joined(&known.1, &values))
                }
                Some(known) => *known = (field, values),
                None if field == SideColumn::Size.field(self.name()) => {}
                None => record.push((field, values)),
            }
        }
        Ok(())
    }
}

/// The lines of two error columns.
fn joined(earlier: &ArrayRef, later: &ArrayRef) -> ArrayRef {
    let Some(earlier) = earlier.as_string_opt::<i32>() else { return later.clone() };
    let lines = earlier.iter().zip(later.as_string::<i32>()).map(|pair| match pair {
        (Some(earlier), Some(later)) => Some(format!("{earlier}\n{later}")),
        (earlier, later) => earlier.or(later).map(str::to_owned),
    });
    Arc::new(StringArray::from_iter(lines))
}
