//! Passes a table's BLOBs through a transform on their way into samples.

use std::num::NonZeroUsize;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::Field;
use blobflow_blob::{ErrorLine, SideColumn};
use blobflow_columns::column;
use blobflow_fetch::{Call, ColumnTransform, Reason, Values, parse_column};
use blobflow_runtime::TaskError;
use blobflow_table::descriptors;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::naming::{Blob, Media, kind_of};
use super::sample::Content;

/// The transform's bytes and values for one BLOB, or why it is left out.
type Verdict = Result<(Bytes, Values), String>;

/// What became of one row's value.
#[derive(Default)]
struct RowResult {
    /// The transform's values, each with its element's position.
    values: Vec<(usize, Values)>,
    errors: Vec<String>,
    size: Option<i64>,
}

/// Replaces the `blobs` of each of `rows`, and updates the columns in `record` that describe them.
pub(super) async fn transform_column(
    transform: &ColumnTransform,
    media: &Media,
    rows: &RecordBatch,
    mut blobs: Vec<&mut Vec<Blob>>,
    record: &mut Vec<(Field, ArrayRef)>,
) -> Result<(), TaskError> {
    let (call, mut tasks) = (transform.calls(rows)?, Vec::new());
    for (row, blobs) in blobs.iter_mut().enumerate() {
        for Blob { position, content, .. } in blobs.drain(..) {
            let verdict = apply(call(row, position), content, transform.largest_input());
            tasks.push(async move { Ok::<_, TaskError>((row, position, verdict.await?)) });
        }
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut verdicts: Vec<_> = stream::iter(tasks).buffer_unordered(cores).try_collect().await?;
    verdicts.sort_by_key(|(row, position, _)| (*row, *position));

    let mut results: Vec<_> = blobs.iter().map(|_| RowResult::default()).collect();
    for (row, position, verdict) in verdicts {
        let result = &mut results[row];
        match verdict {
            Ok((bytes, values)) => {
                *result.size.get_or_insert(0) += bytes.len() as i64;
                result.values.push((position, values));
                let kind = kind_of(&bytes);
                blobs[row].push(Blob { position, kind, content: Content::Bytes(bytes) });
            }
            Err(error) => {
                let label = (!media.is_scalar()).then(|| position.to_string());
                result.errors.push(ErrorLine::format(label.as_deref(), error));
            }
        }
    }
    describe(transform, media, rows, &results, record)
}

async fn apply(call: Call, content: Content, largest: u64) -> Result<Verdict, TaskError> {
    let bytes = match content {
        Content::Bytes(bytes) => bytes,
        Content::Stored(blob, length) if length <= largest => blob.0.read(&blob.1).await?,
        _ => return Ok(Err(format!("{}: over {largest} bytes", Reason::TooLarge.as_str()))),
    };
    let verdict = tokio::task::spawn_blocking(move || call.run(bytes)).await??;
    Ok(verdict.map_err(|error| error.to_string()))
}

fn describe(
    transform: &ColumnTransform,
    media: &Media,
    rows: &RecordBatch,
    results: &[RowResult],
    record: &mut Vec<(Field, ArrayRef)>,
) -> Result<(), TaskError> {
    let mut shaped = Vec::new();
    for (row, result) in results.iter().enumerate() {
        let values_at = |at| result.values.iter().find(|it| it.0 == at).map(|it| it.1.clone());
        shaped.push(descriptors(rows.column(media.at), row)?.filter_map(|at, _| values_at(at)));
    }
    for (nth, field) in transform.fields(&media.field).into_iter().enumerate() {
        let values = parse_column(&transform.texts(nth, shaped.iter()), &field)?;
        set_column(record, field, values);
    }
    let size = SideColumn::Size.field(media.field.name());
    if position(record, &size).is_some() {
        set_column(record, size, Arc::new(Int64Array::from_iter(results.iter().map(|it| it.size))));
    }
    let error = SideColumn::Error.field(media.field.name());
    let earlier = position(record, &error).and_then(|at| record[at].1.as_string_opt::<i32>());
    let lines = |(row, result): (usize, &RowResult)| {
        let earlier = earlier.filter(|texts| texts.is_valid(row)).map(|texts| texts.value(row));
        let lines: Vec<_> =
            earlier.into_iter().chain(result.errors.iter().map(|it| &**it)).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    };
    let errors: StringArray = results.iter().enumerate().map(lines).collect();
    set_column(record, error, Arc::new(errors));
    Ok(())
}

fn position(record: &[(Field, ArrayRef)], field: &Field) -> Option<usize> {
    record.iter().position(|it| column::is_same(it.0.name(), field.name()))
}

fn set_column(record: &mut Vec<(Field, ArrayRef)>, field: Field, values: ArrayRef) {
    match position(record, &field) {
        Some(at) => record[at] = (field, values),
        None => record.push((field, values)),
    }
}
