//! Writes a shard as a Parquet file with the BLOBs in its columns.
//!
//! A BLOB is a struct of `bytes` and `path`, which is how Hugging Face `datasets` stores an image.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::Arc;

use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, RecordBatch, StringArray, StructArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::{Takedowns, arrays};
use blobflow_runtime::TaskError;
use blobflow_storage::Folder;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;
use serde_json::json;

use super::index::{self, ParquetFile};
use super::state::ShardDraft;
use super::{ExportError, withdrawal};

/// A streaming reader holds one row group in memory. Groups also end at a size in bytes.
const ROW_GROUP_ROWS: usize = 1000;
/// BLOBs are handed to the Parquet writer in batches of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// It blocks.
pub(super) fn write(
    draft: &ShardDraft,
    takedowns: &Takedowns,
    folder: &Folder,
    name: &str,
) -> Result<(), TaskError> {
    let fault = ExportError::output(folder.root());
    let mut archive = tar::Archive::new(draft.tar.reader(folder));
    let mut members = archive.entries().map_err(&fault)?;
    // The tar has the files in the order of the rows, with others such as `KEY.json` in between.
    let mut read = |wanted: &str| -> io::Result<Vec<u8>> {
        loop {
            let mut member = members.next().ok_or(io::ErrorKind::UnexpectedEof)??;
            if *member.path_bytes() == *wanted.as_bytes() {
                let mut bytes = Vec::with_capacity(member.size() as usize);
                return member.read_to_end(&mut bytes).map(|_| bytes);
            }
        }
    };
    let mut file = ParquetFile::new(folder, name);
    withdrawal::for_each_batch(draft.rows.reader(folder), takedowns, |rows| {
        let rows = arrow_select::filter::filter_record_batch(&rows, &index::has_sample(&rows))?;
        let names: Vec<_> =
            index::columns_of(&rows).filter(|it| index::holds_file_names(&it.0)).collect();
        let (mut first, mut size, mut blobs) = (0, 0, HashMap::new());
        for row in 0..rows.num_rows() {
            for (_, column) in &names {
                for name in names_in(&column.slice(row, 1)).iter().flatten() {
                    let bytes = read(name).map_err(&fault)?;
                    size += bytes.len();
                    blobs.insert(name.to_owned(), bytes);
                }
            }
            if size >= BATCH_BYTES || row + 1 == rows.num_rows() {
                let batch = with_blobs(&rows.slice(first, row + 1 - first), &blobs)?;
                file.write_with(&batch, |properties| describe(&batch, &names, properties))?;
                (first, size, blobs) = (row + 1, 0, HashMap::new());
            }
        }
        Ok(())
    })?;
    Ok(file.finish().map(drop)?)
}

/// The names in a column of file names or of lists of them, which may be a slice.
fn names_in(column: &ArrayRef) -> StringArray {
    let all = arrays::elements(column).as_string::<i32>();
    match column.as_list_opt::<i32>().map(ListArray::value_offsets) {
        Some([first, .., last]) => all.slice(*first as usize, (last - first) as usize),
        _ => all.clone(),
    }
}

/// Replaces each file name with a struct of the file's bytes and its name.
fn with_blobs(
    rows: &RecordBatch,
    blobs: &HashMap<String, Vec<u8>>,
) -> Result<RecordBatch, TaskError> {
    let mut columns = Vec::new();
    for (field, column) in index::columns_of(rows) {
        if !index::holds_file_names(&field) {
            columns.push((field, column));
            continue;
        }
        let (names, mut bytes) = (names_in(&column), BinaryBuilder::new());
        names.iter().for_each(|name| bytes.append_option(name.and_then(|it| blobs.get(it))));
        let parts =
            [Field::new("bytes", DataType::Binary, true), Field::new("path", DataType::Utf8, true)];
        let (nulls, values) =
            (names.nulls().cloned(), vec![Arc::new(bytes.finish()) as _, Arc::new(names) as _]);
        let mut files: ArrayRef =
            Arc::new(StructArray::try_new(parts.to_vec().into(), values, nulls)?);
        if let Some(list) = column.as_list_opt::<i32>() {
            let item = Arc::new(Field::new_list_field(files.data_type().clone(), true));
            let lengths = list.value_offsets().windows(2).map(|it| (it[1] - it[0]) as usize);
            let offsets = arrow_buffer::OffsetBuffer::from_lengths(lengths);
            files = Arc::new(ListArray::try_new(item, offsets, files, list.nulls().cloned())?);
        }
        columns.push((Field::new(field.name(), files.data_type().clone(), true), files));
    }
    Ok(index::batch_of(columns)?)
}

/// The file's schema and settings. A BLOB column is declared to hold images if one of the files in
/// `names`, which are the first batch's, has an image's extension.
fn describe(
    batch: &RecordBatch,
    names: &[(Field, ArrayRef)],
    mut properties: WriterPropertiesBuilder,
) -> (SchemaRef, WriterPropertiesBuilder) {
    let is_image = |name: &str| {
        let extension = name.rsplit('.').next().unwrap_or_default();
        ["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"].contains(&extension)
    };
    let mut features = serde_json::Map::new();
    for (field, column) in names {
        let (is_list, image) = (field.data_type().is_nested(), json!({ "_type": "Image" }));
        if names_in(column).iter().flatten().any(is_image) {
            features.insert(field.name().clone(), if is_list { json!([image]) } else { image });
        }
        // Media is compressed already, and no reader filters on its bytes.
        let within: &[_] = if is_list { &["list", "item", "bytes"] } else { &["bytes"] };
        let parts = [field.name().as_str()].into_iter().chain(within.iter().copied());
        let path = ColumnPath::new(parts.map(String::from).collect());
        properties = properties
            .set_column_compression(path.clone(), Compression::UNCOMPRESSED)
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_statistics_enabled(path, EnabledStatistics::None);
    }
    let (key, info) = ("huggingface".to_owned(), json!({ "info": { "features": features } }));
    let properties = properties
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_key_value_metadata(Some(vec![KeyValue::new(key.clone(), info.to_string())]));
    let fields = batch.schema_ref().fields().clone();
    (Arc::new(Schema::new_with_metadata(fields, [(key, info.to_string())].into())), properties)
}
