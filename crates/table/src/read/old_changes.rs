//! Reads the changes in a primary-key table's file that was written under another schema.
//!
//! The `paimon` crate looks for the column of row kinds among that schema's fields, and so fails.

use arrow_array::{RecordBatch, new_null_array};
use blobflow_columns::batch::cast_strictly;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;

use crate::{Chunk, ReadError, TableScan};

/// The schema of `part`, if it holds changes and that is not the scan's.
pub(crate) fn other_schema(scan: &TableScan, part: &DataSplit) -> Option<i64> {
    let id = part.data_files().first()?.schema_id;
    (scan.has_primary_key() && part.is_streaming() && id != scan.definition().id()).then_some(id)
}

/// Reads `part` under its own schema, and gives its rows in the columns of `scan`.
pub(crate) async fn read(
    scan: TableScan,
    part: &DataSplit,
    schema_id: i64,
) -> Result<BoxStream<'static, Result<Chunk, ReadError>>, ReadError> {
    let own = scan.table().schema_manager().schema(schema_id).await.map_err(scan.fault())?;
    let is_read = |id| scan.fields().iter().any(|field| field.id() == id);
    let shared = own.fields().iter().filter(|field| is_read(field.id()));
    let names: Vec<_> = shared.map(|field| field.name().to_owned()).collect();
    let table = scan.address().with_schema((*own).clone())?;
    let then =
        TableScan::of(scan.address(), table)?.project(names.iter().chain(own.primary_keys()))?;
    let chunks = then.read_in_batches(part, then.batch_rows(part).await?)?;
    let convert = move |(rows, kinds): Chunk| {
        let columns = scan.fields().iter().zip(scan.schema().fields()).map(|(field, wanted)| {
            match then.fields().iter().position(|old| old.id() == field.id()) {
                Some(at) => cast_strictly(rows.column(at), wanted.data_type()),
                None => Ok(new_null_array(wanted.data_type(), rows.num_rows())),
            }
        });
        Ok((
            RecordBatch::try_new(scan.schema().clone(), columns.collect::<Result<_, _>>()?)?,
            kinds,
        ))
    };
    Ok(chunks.and_then(move |chunk| std::future::ready(convert(chunk))).boxed())
}
