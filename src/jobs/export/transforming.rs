//! Passes a table's BLOBs through a transform on their way into samples.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::Field;
use blobflow_fetch::{ColumnTransform, Facts, FetchedColumn, Transformer};
use blobflow_runtime::TaskError;
use blobflow_shards::sample::Content;
use blobflow_shards::sample::naming::{Blob, Media};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

/// Replaces the `blobs` of each of `rows`, and updates the columns in `record` that describe them.
pub(super) async fn transform_column(
    (transformer, transform): (&Transformer, &ColumnTransform),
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
            let content = contents.remove(&position)?;
            let verdict = transformer.run(element, content.size(), chunks_of(content));
            tasks.push(async move { Ok::<_, TaskError>(((row, position), verdict.await?)) });
            Some(())
        }));
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut verdicts: HashMap<_, _> =
        stream::iter(tasks).buffer_unordered(2 * cores).try_collect().await?;

    let mut all = Vec::new();
    for (row, shape) in shapes.into_iter().enumerate() {
        let facts = all.push_mut(Facts::default());
        let values = shape.filter_map(|position, ()| {
            let verdict = verdicts.remove(&(row, position))?;
            let body = verdict.map_err(|failure| facts.failures.push(failure)).ok()?;
            *facts.size.get_or_insert(0) += body.len();
            let values = body.values().clone();
            blobs[row].push(Blob {
                position,
                kind: Default::default(),
                content: Content::staged(body, None),
            });
            Some(values)
        });
        facts.transformed = Some(values.into());
    }
    for blob in blobs.into_iter().flatten().filter(|_| !media.has_fixed_extension()) {
        blob.kind = blob.content.kind()?;
    }
    Ok(column.describe_in(record, &all)?)
}

/// It reads nothing until it is polled.
fn chunks_of(content: Content) -> BoxStream<'static, Result<Bytes, TaskError>> {
    match content {
        Content::Stored(blob, _) => blob.chunks(),
        _ => stream::iter(content.in_memory().unwrap_or_default().to_vec()).map(Ok).boxed(),
    }
}
