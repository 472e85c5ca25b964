//! The columns of an index that say where each file's bytes lie in its shard.
//!
//! A BLOB column `NAME` has one called `__NAME_ranges__`, with an entry for each of its file names.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, UInt32Type};
use arrow_array::{Array, ArrayRef, Int64Array, ListArray, RecordBatch, StructArray, UInt32Array};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{ArrowError, DataType, Field, Fields};
use blobflow_blob::arrays;

use crate::index::{self, holds_file_names};

/// The field metadata that marks such a column.
const RANGES: &str = "blobflow.ranges";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileRange {
    pub offset: u64,
    pub size: u64,
    pub crc: Option<u32>,
}

/// By file name.
pub(crate) type Ranges = HashMap<String, FileRange>;

pub(crate) fn column_name(blob: &str) -> String {
    format!("__{blob}_ranges__")
}

pub(crate) fn holds_ranges(field: &Field) -> bool {
    field.metadata().contains_key(RANGES)
}

pub(crate) fn without(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    index::batch_of(index::columns_of(rows).filter(|it| !holds_ranges(&it.0)))
}

/// The names of a row's files in one column.
pub(crate) fn names_in(names: &ArrayRef, row: usize) -> impl Iterator<Item = &str> {
    let all = arrays::elements(names).as_string_opt::<i32>();
    arrays::present(names, row).filter_map(move |at| Some(all?.value(at)))
}

/// Gives listed rows these ranges, in place of any that they have. An unknown one is NULL.
pub(crate) fn with(rows: &RecordBatch, ranges: &Ranges) -> Result<RecordBatch, ArrowError> {
    let mut columns: Vec<_> = index::columns_of(rows).filter(|it| !holds_ranges(&it.0)).collect();
    let blobs = columns.iter().filter(|it| holds_file_names(&it.0));
    let added: Vec<_> =
        blobs.map(|(field, names)| column_of(field, names, ranges)).collect::<Result<_, _>>()?;
    // A draft's last column may be the hidden one of `withdrawal`.
    let at = columns.iter().rposition(|it| holds_file_names(&it.0)).map_or(0, |last| last + 1);
    columns.splice(at..at, added);
    index::batch_of(columns)
}

fn column_of(
    blob: &Field,
    names: &ArrayRef,
    ranges: &Ranges,
) -> Result<(Field, ArrayRef), ArrowError> {
    let rows = || (0..names.len()).map(|row| names_in(names, row));
    let all: Vec<_> = rows().flatten().map(|name| ranges.get(name)).collect();
    let numbers = |pick: fn(&FileRange) -> u64| {
        Arc::new(all.iter().map(|it| it.map(|it| pick(it).cast_signed())).collect::<Int64Array>())
    };
    let crcs: UInt32Array = all.iter().map(|it| it.and_then(|it| it.crc)).collect();
    let parts =
        [("offset", DataType::Int64), ("size", DataType::Int64), ("crc32", DataType::UInt32)];
    let parts: Fields =
        parts.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect();
    let values: Vec<ArrayRef> =
        vec![numbers(|it| it.offset), numbers(|it| it.size), Arc::new(crcs)];
    let values = StructArray::try_new(parts, values, None)?;
    let item = Field::new_list_field(values.data_type().clone(), true);
    let offsets = OffsetBuffer::from_lengths(rows().map(Iterator::count));
    let list = ListArray::try_new(item.into(), offsets, Arc::new(values), names.nulls().cloned())?;
    let field = Field::new(column_name(blob.name()), list.data_type().clone(), true);
    Ok((field.with_metadata([(RANGES.to_owned(), String::new())].into()), Arc::new(list)))
}

/// Gives each file of listed rows the offset that `offset_of` its name gives, and keeps its size and CRC.
pub(crate) fn moved(
    rows: &RecordBatch,
    offset_of: impl Fn(&str) -> Option<u64>,
) -> Result<RecordBatch, ArrowError> {
    let mut columns: Vec<_> = index::columns_of(rows).collect();
    for (blob, names) in index::columns_of(rows).filter(|it| holds_file_names(&it.0)) {
        let Some(Recorded { lists, .. }) = Recorded::of(rows, blob.name()) else { continue };
        let (parts, mut values, nulls) = lists.values().as_struct().clone().into_parts();
        let mut offsets = vec![None; values[0].len()];
        for (row, own) in lists.value_offsets().windows(2).enumerate() {
            for (at, name) in (own[0] as usize..own[1] as usize).zip(names_in(&names, row)) {
                offsets[at] = offset_of(name).map(u64::cast_signed);
            }
        }
        values[0] = Arc::new(Int64Array::from(offsets));
        let values = Arc::new(StructArray::try_new(parts, values, nulls)?);
        let at = rows.schema_ref().index_of(&column_name(blob.name()))?;
        columns[at].1 = arrays::replace_elements(rows.column(at), values)?;
    }
    index::batch_of(columns)
}

/// The ranges that listed rows record for one BLOB column.
pub(crate) struct Recorded<'a> {
    lists: &'a ListArray,
    offsets: &'a Int64Array,
    sizes: &'a Int64Array,
    crcs: &'a UInt32Array,
}

impl<'a> Recorded<'a> {
    pub fn of(rows: &'a RecordBatch, blob: &str) -> Option<Self> {
        let lists = rows.column_by_name(&column_name(blob))?.as_list_opt::<i32>()?;
        let [offsets, sizes, crcs] = lists.values().as_struct_opt()?.columns() else { return None };
        let (offsets, sizes) =
            (offsets.as_primitive_opt::<Int64Type>()?, sizes.as_primitive_opt()?);
        Some(Self { lists, offsets, sizes, crcs: crcs.as_primitive_opt::<UInt32Type>()? })
    }

    /// That of a row's `nth` file.
    pub fn get(&self, row: usize, nth: usize) -> Option<FileRange> {
        let at = self.lists.value_offsets()[row] as usize + nth;
        if nth >= self.lists.value_length(row) as usize || self.offsets.is_null(at) {
            return None;
        }
        let (offset, size) =
            (self.offsets.value(at).try_into().ok()?, self.sizes.value(at).try_into().ok()?);
        Some(FileRange { offset, size, crc: self.crcs.is_valid(at).then(|| self.crcs.value(at)) })
    }
}

/// A file of a shard's samples.
pub(crate) struct ListedFile {
    /// Its BLOB column.
    pub column: Arc<Field>,
    /// The number of its sample in the shard.
    pub row: u64,
    pub name: String,
    pub range: Option<FileRange>,
}

/// The files of `samples`, which come after `first_row` others, column by column.
pub(crate) fn files_in(samples: &RecordBatch, first_row: u64) -> Vec<ListedFile> {
    let mut files = Vec::new();
    for (field, names) in index::columns_of(samples).filter(|it| holds_file_names(&it.0)) {
        let (recorded, column) = (Recorded::of(samples, field.name()), Arc::new(field));
        for row in 0..samples.num_rows() {
            files.extend(names_in(&names, row).enumerate().map(|(nth, name)| ListedFile {
                column: column.clone(),
                row: first_row + row as u64,
                name: name.to_owned(),
                range: recorded.as_ref().and_then(|it| it.get(row, nth)),
            }));
        }
    }
    files
}
