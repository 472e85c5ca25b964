//! Reads a row group in batches of bounded size.
//!
//! The footer does not say how large decoded rows are: a thousand rows may share one dictionary
//! value of a megabyte. So rows are first decoded as Arrow views, which copy nothing, and measured.
//! Only those that fit in a batch are then copied.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow_schema::{ArrowError, DataType, FieldRef, SchemaRef};
use arrow_select::concat::concat_batches;
use arrow_select::take::take;
use blobflow_columns::batch::cast_strictly;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::RowGroupMetaData;

use super::ParquetList;
use super::types::{with_views, without_dictionaries};
use crate::BATCH_BYTES;
use crate::error::invalid;

/// A decoded row may exceed this size only if its whole row group, as stored, does too.
pub(super) const ROW_LIMIT: usize = 64 << 20;
/// The most rows to decode before measuring them. It is small because delta encodings copy values
/// even into views.
const STEP_ROWS: usize = 64;

pub(super) struct GroupReader {
    decoder: ParquetRecordBatchReader,
    /// Decoded rows that the last batch had no room for.
    rest: Option<RecordBatch>,
    schema: SchemaRef,
    row_limit: usize,
}

impl GroupReader {
    /// Reads from `row` to the end of its row group or of the share, with dictionaries unpacked.
    pub fn open(list: &ParquetList, row: u64) -> io::Result<Self> {
        let index = list.edges.partition_point(|&edge| edge <= row) - 1;
        let (first, end) = (list.edges[index], list.edges[index + 1].min(list.share.end));
        let schema = without_dictionaries(&list.schema_of_group(index, usize::MAX)?);
        let (file, metadata, roots) =
            (list.file.open_chunks()?, list.metadata.metadata(), &list.roots);
        let group = metadata.row_group(index);
        let options = ArrowReaderOptions::new().with_schema(Arc::new(with_views(&schema)));
        let viewed = ArrowReaderMetadata::try_new(metadata.clone(), options).map_err(invalid)?;
        let decoder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, viewed)
            .with_projection(ProjectionMask::roots(group.schema_descr(), roots.iter().copied()))
            .with_row_groups(vec![index])
            .with_offset((row - first) as usize)
            .with_limit((end - row) as usize)
            .with_batch_size(step_rows(group))
            .build()
            .map_err(invalid)?;
        let stored = group.columns().iter().map(|chunk| chunk.uncompressed_size().max(0) as usize);
        let row_limit = stored.fold(0, usize::saturating_add).max(ROW_LIMIT);
        let schema = Arc::new(schema.project(roots).map_err(invalid)?);
        Ok(Self { decoder, rest: None, schema, row_limit })
    }

    /// Returns up to `most` rows, and whether the row after them was skipped as too large.
    pub fn read(&mut self, most: usize) -> Result<Option<(RecordBatch, bool)>, ArrowError> {
        let (mut parts, mut rows, mut bytes, mut last_row_bytes) = (Vec::new(), 0, 0, 0);
        let has_room = |rows, bytes| rows < most && bytes < BATCH_BYTES;
        while has_room(rows, bytes) {
            let next = self.rest.take().map(Ok).or_else(|| self.decoder.next());
            let Some(decoded) = next.transpose()? else { break };
            let mut taken = 0;
            while taken < decoded.num_rows() && has_room(rows, bytes) {
                let cells = decoded.columns().iter().map(|column| weigh(column, taken..taken + 1));
                last_row_bytes = cells.sum();
                (taken, rows, bytes) = (taken + 1, rows + 1, bytes + last_row_bytes);
            }
            let left = decoded.num_rows() - taken;
            self.rest = (left > 0).then(|| decoded.slice(taken, left));
            parts.push(decoded.slice(0, taken));
        }
        let Some(first) = parts.first() else { return Ok(None) };
        let skips_last = last_row_bytes > self.row_limit;
        let viewed = concat_batches(first.schema_ref(), &parts)?;
        Ok(Some((self.copy(&viewed, rows - usize::from(skips_last))?, skips_last)))
    }

    /// The first `rows` rows, in types that own their bytes.
    fn copy(&self, viewed: &RecordBatch, rows: usize) -> Result<RecordBatch, ArrowError> {
        // Not a slice, because casting a sliced list copies the items of every row.
        let first = UInt32Array::from_iter_values(0..rows as u32);
        let copy = |(column, field): (&ArrayRef, &FieldRef)| {
            cast_strictly(&take(column, &first, None)?, field.data_type())
        };
        let columns = viewed.columns().iter().zip(self.schema.fields()).map(copy);
        let columns = columns.collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)
    }
}

/// How many rows to decode at once: fewer if rows of average size would overfill a batch.
fn step_rows(group: &RowGroupMetaData) -> usize {
    let sizes = group.columns().iter().map(|chunk| {
        let fixed_width = i64::from(chunk.column_descr().type_length()).max(1);
        let unencoded = chunk.unencoded_byte_array_data_bytes().unwrap_or(0);
        chunk.uncompressed_size().max(unencoded).max(chunk.num_values().saturating_mul(fixed_width))
    });
    let row_bytes = sizes.fold(0, i64::saturating_add) / group.num_rows().max(1);
    (BATCH_BYTES / row_bytes.max(1) as usize).clamp(1, STEP_ROWS)
}

/// About how many bytes these rows take once they are copied.
fn weigh(array: &ArrayRef, rows: Range<usize>) -> usize {
    let Range { start, end } = rows;
    let items = |offsets: &[i32]| offsets[start] as usize..offsets[end] as usize;
    // A view starts with its length.
    let lengths = |views: &[u128]| views[start..end].iter().map(|it| *it as u32 as usize).sum();
    let sum = |parts: &[ArrayRef], rows: Range<usize>| -> usize {
        parts.iter().map(|part| weigh(part, rows.clone())).sum()
    };
    match array.data_type() {
        DataType::Utf8View => lengths(array.as_string_view().views()),
        DataType::BinaryView => lengths(array.as_binary_view().views()),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            weigh(list.values(), items(list.value_offsets()))
        }
        DataType::LargeList(_) => {
            let list = array.as_list::<i64>();
            let offsets = list.value_offsets();
            weigh(list.values(), offsets[start] as usize..offsets[end] as usize)
        }
        DataType::FixedSizeList(_, size) => {
            let size = *size as usize;
            weigh(array.as_fixed_size_list().values(), start * size..end * size)
        }
        DataType::Map(..) => {
            let map = array.as_map();
            sum(map.entries().columns(), items(map.value_offsets()))
        }
        DataType::Struct(_) => sum(array.as_struct().columns(), rows),
        DataType::FixedSizeBinary(width) => *width as usize * rows.len(),
        other => other.primitive_width().unwrap_or(1) * rows.len(),
    }
}
