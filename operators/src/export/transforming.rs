//! Passes a table's BLOBs through a transform on their way into samples.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::Field;
use blobflow_blob::SideColumn;
use blobflow_columns::column;
use blobflow_fetch::{
    ColumnTransform, Element, Facts, Failure, FetchedColumn, LinkError, Reason, Values,
};
use blobflow_runtime::TaskError;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::naming::{Blob, Media, kind_of};
use super::sample::Content;

/// Replaces the `blobs` of each of `rows`, and updates the columns in `record` that describe them.
pub(super) async fn transform_column(
    transform: &ColumnTransform,
    media: &Media,
    rows: &RecordBatch,
    mut blobs: Vec<&mut Vec<Blob>>,
    record: &mut Vec<(Field, ArrayRef)>,
) -> Result<(), TaskError> {
    let column = FetchedColumn::stored(&media.field, transform.clone());
    let (mut shapes, mut tasks) = (Vec::new(), Vec::new());
    for (row, (value, blobs)) in column.elements(rows)?.into_iter().zip(&mut blobs).enumerate() {
        let mut contents: HashMap<_, _> =
            blobs.drain(..).map(|it| (it.position, it.content)).collect();
        shapes.push(value.filter_map(|position, element| {
            let verdict = apply(element, contents.remove(&position)?, transform.largest_input());
            tasks.push(async move { Ok::<_, TaskError>(((row, position), verdict.await?)) });
            Some(())
        }));
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut verdicts: HashMap<_, _> =
        stream::iter(tasks).buffer_unordered(cores).try_collect().await?;

    let mut all = Vec::new();
    for (row, shape) in shapes.into_iter().enumerate() {
        let facts = all.push_mut(Facts::default());
        let values = shape.filter_map(|position, ()| {
            let verdict = verdicts.remove(&(row, position))?;
            let (bytes, values) = verdict.map_err(|failure| facts.failures.push(failure)).ok()?;
            *facts.size.get_or_insert(0) += bytes.len() as u64;
            blobs[row].push(Blob {
                position,
                kind: kind_of(&bytes),
                content: Content::Bytes(bytes),
            });
            Some(values)
        });
        facts.transformed = Some(values.into());
    }
    let mut described = column.describe(&all)?;
    // The transform's own columns come before a new error column.
    described.rotate_left(2);
    for (field, values) in described {
        let known = record.iter_mut().find(|it| column::is_same(it.0.name(), field.name()));
        match known {
            Some(known) if field == column.error_field() => {
                *known = (field, joined(&known.1, &values))
            }
            Some(known) => *known = (field, values),
            None if field == SideColumn::Size.field(column.name()) => {}
            None => record.push((field, values)),
        }
    }
    Ok(())
}

async fn apply(
    element: Element,
    content: Content,
    largest: u64,
) -> Result<Result<(Bytes, Values), Failure>, TaskError> {
    let bytes = match content {
        Content::Bytes(bytes) => bytes,
        Content::Stored(blob, length) if length <= largest => blob.0.read(&blob.1).await?,
        _ => {
            let error = LinkError::new(Reason::TooLarge, format!("over {largest} bytes"));
            return Ok(Err(element.failure(&error)));
        }
    };
    Ok(tokio::task::spawn_blocking(move || element.transform_stored(bytes)).await??)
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
