//! Replaces the descriptors in a batch's cells by their bytes.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::LargeBinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, LargeBinaryArray, ListArray, MapArray, RecordBatch, StructArray, UInt64Array,
};
use arrow_schema::{ArrowError, DataType, FieldRef, Schema, SchemaRef};
use arrow_select::take::take;
use blobflow_blob::Descriptor;

use super::shown;
use crate::{ReadError, ResolveError, Resolver};

/// A batch with bytes in it ends once it holds about this many.
pub const BATCH_BYTES: usize = 8 << 20;

/// A BLOB column of any layout, flattened: all its elements, and each row's offset among them.
struct Elements<'a> {
    values: &'a LargeBinaryArray,
    offsets: Option<&'a [i32]>,
}

impl<'a> Elements<'a> {
    fn of(column: &'a dyn Array, name: &str) -> Result<Self, ReadError> {
        let (values, offsets) = match column.data_type() {
            DataType::List(_) => {
                let list = column.as_list::<i32>();
                (list.values().as_ref(), Some(list.value_offsets()))
            }
            DataType::Map(..) => {
                (column.as_map().values().as_ref(), Some(column.as_map().value_offsets()))
            }
            _ => (column, None),
        };
        let values = values.as_binary_opt().ok_or_else(|| {
            ReadError::Invalid(format!(
                "the column {name:?} is {}; descriptors must be LargeBinary, or a List or Map of it",
                column.data_type()
            ))
        })?;
        Ok(Self { values, offsets })
    }

    /// The descriptors in `rows`, leaving out NULL elements.
    fn descriptors(
        &self,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Result<Descriptor, ResolveError>> {
        let at = |row: usize| self.offsets.map_or(row, |offsets| offsets[row] as usize);
        let present = (at(rows.start)..at(rows.end)).filter(|&it| self.values.is_valid(it));
        present.map(|element| Ok(Descriptor::from_bytes(self.values.value(element))?))
    }
}

impl Resolver {
    /// Resolves `columns` in as many leading rows as fit in a batch, and in at least one.
    #[doc(hidden)]
    pub async fn resolve_some(
        &self,
        batch: &RecordBatch,
        columns: &[usize],
    ) -> Result<RecordBatch, ReadError> {
        let batch = batch.slice(0, rows_that_fit(batch, columns)?);
        let every_row = UInt64Array::from_iter_values(0..batch.num_rows() as u64);
        let (schema, mut arrays, rows) = batch.into_parts();
        let schema = self.resolved_schema(&schema, columns);
        for &column in columns {
            let field = schema.field(column);
            // A slice of a list still holds the other rows' elements.
            let own = take(&arrays[column], &every_row, None)?;
            let elements = Elements::of(&own, field.name())?;
            let blobs = elements.descriptors(0..rows).collect::<Result<Vec<_>, _>>()?;
            let found = self.read_all(&blobs).await?;
            if let Some(gone) = found.iter().position(Option::is_none)
                && !self.null_on_missing
            {
                return Err(ResolveError::Missing(shown(blobs[gone].uri())).into());
            }
            let size = found.iter().flatten().map(|bytes| bytes.len()).sum();
            let mut values = LargeBinaryBuilder::with_capacity(elements.values.len(), size);
            let mut found = found.into_iter();
            for element in elements.values {
                values.append_option(element.and_then(|_| found.next().flatten()));
            }
            arrays[column] = with_elements(&own, field.data_type(), Arc::new(values.finish()))?;
        }
        Ok(RecordBatch::try_new(schema, arrays)?)
    }

    /// The schema after resolving `columns`, in which a missing file may have left NULL.
    #[doc(hidden)]
    pub fn resolved_schema(&self, schema: &SchemaRef, columns: &[usize]) -> SchemaRef {
        if !self.null_on_missing {
            return schema.clone();
        }
        let mut fields = schema.fields().to_vec();
        columns.iter().for_each(|&column| fields[column] = with_null_blobs(&fields[column]));
        Schema::new_with_metadata(fields, schema.metadata().clone()).into()
    }
}

fn with_null_blobs(field: &FieldRef) -> FieldRef {
    let own = field.as_ref().clone();
    let changed = match field.data_type() {
        DataType::List(element) => DataType::List(with_null_blobs(element)),
        DataType::Map(entry, sorted) => DataType::Map(with_null_blobs(entry), *sorted),
        DataType::Struct(entry) if entry.len() == 2 => {
            DataType::Struct([entry[0].clone(), with_null_blobs(&entry[1])].into())
        }
        _ => return own.with_nullable(true).into(),
    };
    own.with_data_type(changed).into()
}

/// A column with the shape of `column`, the type `to`, and these elements.
fn with_elements(
    column: &ArrayRef,
    to: &DataType,
    values: ArrayRef,
) -> Result<ArrayRef, ArrowError> {
    let nulls = column.nulls().cloned();
    Ok(match to {
        DataType::List(element) => {
            let offsets = column.as_list::<i32>().offsets().clone();
            Arc::new(ListArray::try_new(element.clone(), offsets, values, nulls)?)
        }
        DataType::Map(entry, sorted) if let DataType::Struct(fields) = entry.data_type() => {
            let map = column.as_map();
            let entries =
                StructArray::try_new(fields.clone(), vec![map.keys().clone(), values], None)?;
            Arc::new(MapArray::try_new(
                entry.clone(),
                map.offsets().clone(),
                entries,
                nulls,
                *sorted,
            )?)
        }
        _ => values,
    })
}

fn rows_that_fit(batch: &RecordBatch, columns: &[usize]) -> Result<usize, ReadError> {
    let name = |column| batch.schema_ref().field(column).name();
    let columns = columns.iter().map(|&column| Elements::of(batch.column(column), name(column)));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    let mut size = 0_u64;
    for row in 0..batch.num_rows() {
        for blob in columns.iter().flat_map(|column| column.descriptors(row..row + 1)) {
            size = size.saturating_add(blob?.length().unwrap_or(BATCH_BYTES as u64));
        }
        if size > BATCH_BYTES as u64 {
            return Ok(row.max(1));
        }
    }
    Ok(batch.num_rows())
}
