//! Writes a shard as a Parquet file with the BLOBs in its columns.
//!
//! A BLOB is a struct of `bytes` and `path`, which is how Hugging Face `datasets` stores an image.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, RecordBatch, StringArray, StructArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::{Takedowns, arrays};
use blobflow_fetch::Reason;
use blobflow_runtime::TaskError;
use blobflow_storage::{Folder, WholeFile};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;
use serde_json::json;

use crate::error::ExportError;
use crate::format::draft::ShardDraft;
use crate::format::parquet_page::LargePage;
use crate::format::withdrawal;
use crate::index::{self, ROW_GROUP_BYTES};
use crate::ranges;
use crate::sample::Sample;
use crate::sample::kind::feature_of;

/// The key of the metadata that declares media.
const HUGGING_FACE: &str = "huggingface";
/// A streaming reader holds one row group in memory. Groups also end at a size in bytes.
const ROW_GROUP_ROWS: usize = 1000;
/// BLOBs are handed to the Parquet writer in batches of about this size.
const BATCH_BYTES: u64 = 1 << 20;
/// The writer copies a value several times, so a larger row goes through a spill file instead.
const LARGEST_IN_MEMORY: u64 = 4 << 20;
/// A page holds under 2 GiB, with the lengths of its values.
const LARGEST_ROW: u64 = 2000 << 20;

/// If Parquet cannot hold the sample, gives the skipped row to list in its place.
pub(crate) fn oversized(sample: &Sample) -> Result<Option<Sample>, TaskError> {
    if sample.members.iter().map(|it| it.1.size()).sum::<u64>() <= LARGEST_ROW {
        return Ok(None);
    }
    let detail = "a Parquet row holds 2,000 MiB at most";
    tracing::warn!("skipping the sample `{}`: {detail}; other formats have no limit", sample.key);
    sample.skipped(Reason::TooLarge, detail)
}

/// It blocks. Without a sample it writes a file only if that `may_be_empty`.
pub(crate) fn write(
    draft: &ShardDraft,
    takedowns: &Takedowns,
    folder: &Folder,
    (name, may_be_empty): (&str, bool),
    spill_dir: &Path,
) -> Result<(), TaskError> {
    let (fault, spill_fault) = (ExportError::output(folder.root()), ExportError::output(spill_dir));
    let mut archive = tar::Archive::new(draft.tar.reader(folder));
    let mut members = archive.entries().map_err(&fault)?;
    // The tar has the files in the order of the rows, with others such as `KEY.json` in between.
    let mut find = |wanted: &str| -> io::Result<_> {
        loop {
            let member = members.next().ok_or(io::ErrorKind::UnexpectedEof)??;
            if *member.path_bytes() == *wanted.as_bytes() {
                return Ok(member);
            }
        }
    };
    let path = folder.root().join(name);
    let unwritten = |error: ParquetError| ExportError::output(&path)(io::Error::other(error));
    let mut shard = None;
    withdrawal::for_each_batch(draft.rows.reader(folder), takedowns, |rows| {
        let rows = ranges::without(&index::samples_in(&rows)?)?;
        let names: Vec<_> =
            index::columns_of(&rows).filter(|it| index::holds_file_names(&it.0)).collect();
        let shard = match &mut shard {
            _ if rows.num_rows() == 0 && !may_be_empty => return Ok(()),
            Some(shard) => shard,
            none => {
                let settings = describe(&with_blobs(&rows.slice(0, 0), &HashMap::new())?, &names);
                let file = folder.create(name).map_err(ExportError::from)?;
                none.insert(Shard::new(file, settings).map_err(unwritten)?)
            }
        };
        let (mut first, mut size, mut blobs) = (0, 0, HashMap::<String, Vec<u8>>::new());
        for row in 0..rows.num_rows() {
            let (before, mut pages) = (size, HashMap::new());
            for (field, column) in &names {
                let (names, mut page) = (names_in(&column.slice(row, 1)), None);
                for name in names.iter().flatten() {
                    let mut member = find(name).map_err(&fault)?;
                    size += member.size();
                    if size - before <= LARGEST_IN_MEMORY {
                        let mut bytes = Vec::with_capacity(member.size() as usize);
                        member.read_to_end(&mut bytes).map_err(&fault)?;
                        blobs.insert(name.to_owned(), bytes);
                        continue;
                    }
                    let page = match &mut page {
                        Some(page) => page,
                        none => {
                            let page =
                                none.insert(LargePage::new(spill_dir).map_err(&spill_fault)?);
                            for bytes in names.iter().flatten().filter_map(|it| blobs.remove(it)) {
                                page.push(bytes.len() as u64, &bytes[..]).map_err(&spill_fault)?;
                            }
                            page
                        }
                    };
                    page.push(member.size(), member).map_err(&spill_fault)?;
                }
                pages.extend(page.map(|page| (bytes_path(field), page)));
            }
            let batch = |from: usize, to: usize| with_blobs(&rows.slice(from, to - from), &blobs);
            if !pages.is_empty() {
                // It gets a row group of its own.
                shard.write(&batch(first, row)?).map_err(unwritten)?;
                shard.end_group(HashMap::new()).map_err(unwritten)?;
                shard.write(&batch(row, row + 1)?).map_err(unwritten)?;
                shard.end_group(pages).map_err(unwritten)?;
            } else if size >= BATCH_BYTES
                || row + 1 == rows.num_rows()
                || shard.rows + row + 1 - first == ROW_GROUP_ROWS
            {
                shard.write(&batch(first, row + 1)?).map_err(unwritten)?;
                if shard.is_group_full() {
                    shard.end_group(HashMap::new()).map_err(unwritten)?;
                }
            } else {
                continue;
            }
            (first, size, blobs) = (row + 1, 0, HashMap::new());
        }
        Ok(())
    })?;
    // The draft's last checksum is at its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    let Some(mut shard) = shard else { return Ok(()) };
    let file = shard.end_group(HashMap::new()).and_then(|()| shard.file.into_inner());
    Ok(file.map_err(unwritten)?.finish().map_err(ExportError::from)?)
}

/// The file, and its open row group.
pub(super) struct Shard {
    pub file: SerializedFileWriter<WholeFile>,
    factory: ArrowRowGroupWriterFactory,
    columns: Vec<ArrowColumnWriter>,
    rows: usize,
}

impl Shard {
    pub fn new(
        file: WholeFile,
        (schema, properties): (SchemaRef, WriterProperties),
    ) -> Result<Self, ParquetError> {
        let (file, factory) =
            ArrowWriter::try_new(file, schema, Some(properties))?.into_serialized_writer()?;
        Ok(Self { file, factory, columns: Vec::new(), rows: 0 })
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<(), ParquetError> {
        if self.columns.is_empty() {
            self.columns =
                self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
        }
        self.rows += rows.num_rows();
        let mut columns = self.columns.iter_mut();
        for (field, values) in index::columns_of(rows).filter(|_| rows.num_rows() > 0) {
            for (leaf, column) in compute_leaves(&field, &values)?.iter().zip(&mut columns) {
                column.write(leaf)?;
            }
        }
        Ok(())
    }

    fn is_group_full(&self) -> bool {
        let bytes: usize = self.columns.iter().map(|it| it.get_estimated_total_bytes()).sum();
        self.rows >= ROW_GROUP_ROWS || bytes >= ROW_GROUP_BYTES
    }

    /// `pages` take the place of those columns, in a group of one row.
    pub fn end_group(
        &mut self,
        mut pages: HashMap<ColumnPath, LargePage>,
    ) -> Result<(), ParquetError> {
        if std::mem::take(&mut self.rows) == 0 {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for column in self.columns.drain(..) {
            let chunk = column.close()?;
            match pages.remove(chunk.close().metadata.column_path()) {
                Some(page) => {
                    page.append_to(&mut group, chunk.close().metadata.column_descr_ptr())?
                }
                None => chunk.append_to_row_group(&mut group)?,
            }
        }
        group.close().map(drop)
    }
}

/// The Parquet column that holds a BLOB column's bytes.
pub(super) fn bytes_path(field: &Field) -> ColumnPath {
    let within: &[_] =
        if field.data_type().is_nested() { &["list", "item", "bytes"] } else { &["bytes"] };
    let parts = [field.name().as_str()].into_iter().chain(within.iter().copied());
    ColumnPath::new(parts.map(String::from).collect())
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

/// The file's schema and settings. A BLOB column is declared to hold the kind of media that the first
/// such file in `names`, which are the first batch's, has.
fn describe(batch: &RecordBatch, names: &[(Field, ArrayRef)]) -> (SchemaRef, WriterProperties) {
    let mut features = serde_json::Map::new();
    for (field, column) in names {
        if let Some(kind) = names_in(column).iter().flatten().find_map(feature_of) {
            let (is_list, feature) = (field.data_type().is_nested(), json!({ "_type": kind }));
            features.insert(field.name().clone(), if is_list { json!([feature]) } else { feature });
        }
    }
    let info = json!({ "info": { "features": features } }).to_string();
    let fields = batch.schema_ref().fields().clone();
    let schema = Schema::new_with_metadata(fields, [(HUGGING_FACE.to_owned(), info)].into());
    let properties = properties(&schema, names.iter().map(|it| bytes_path(&it.0)));
    (schema.into(), properties)
}

/// The settings of a shard whose BLOBs' bytes are in the columns `blobs`.
pub(super) fn properties(
    schema: &Schema,
    blobs: impl Iterator<Item = ColumnPath>,
) -> WriterProperties {
    let info = schema
        .metadata()
        .get(HUGGING_FACE)
        .map(|it| vec![KeyValue::new(HUGGING_FACE.into(), it.clone())]);
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(Default::default()))
        .set_key_value_metadata(info);
    for path in blobs {
        // Media is compressed already, and no reader filters on its bytes.
        properties = properties
            .set_column_compression(path.clone(), Compression::UNCOMPRESSED)
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_statistics_enabled(path, EnabledStatistics::None);
    }
    properties.build()
}
