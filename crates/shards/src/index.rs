//! The rows behind a shard's samples, and the Parquet file that lists them.
//!
//! A listed row has its own columns, its key, and for each BLOB column the names of its files.

use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, RecordBatch, StringArray};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_json::WriterBuilder;
use arrow_json::writer::LineDelimited;
use arrow_schema::{ArrowError, DataType, Field, Schema};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::{Layout, SideColumn, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column;
use blobflow_columns::column::ColumnError;
use blobflow_runtime::{BoxError, TaskError};
use blobflow_storage::{DraftReader, Folder, WholeFile};
use bytes::Bytes;
use crc32fast::Hasher;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;

use crate::error::ExportError;
use crate::format::floats::PlainFloats;

pub const KEY: &str = "__key__";
/// The column that names the file or folder with the row's sample. It is NULL for a skipped row.
pub const SHARD: &str = "__shard__";
/// The field metadata that marks a column of file names. Its value is the URL column's name.
pub const FILES_FROM: &str = "blobflow.files_from";
/// In an export, such a column's metadata that says whether its files may differ from the served bytes.
pub const TRANSFORMED: &str = "blobflow.transformed";
/// The metadata of [`KEY`] that names the column whose text the samples have as `txt`.
pub(crate) const CAPTION_FROM: &str = "blobflow.caption_from";
/// A row group ends at this encoded size, which bounds the writer's memory.
pub(crate) const ROW_GROUP_BYTES: usize = 8 << 20;
/// In a file's footer, it precedes 8 hex digits: the CRC-32 of all the file's other bytes.
const CRC_MARK: &str = "crc32 of this file: ";

pub fn key_field() -> Field {
    Field::new(KEY, DataType::Utf8, true)
}

/// The key of the sample that a file belongs to. A key has no dot.
pub(crate) fn key_in(file_name: &str) -> &str {
    file_name.split('.').next().unwrap_or_default()
}

/// The column of a BLOB column's file names: one name for a scalar, and otherwise a list.
pub(crate) fn file_names(blob: &Field, urls: Option<&str>, names: ListArray) -> (Field, ArrayRef) {
    let mut all = names.values().as_string::<i32>().iter();
    let column: ArrayRef = match arrays::shape(blob).0 == Layout::Scalar {
        true => Arc::new(StringArray::from_iter(
            (0..names.len()).map(|row| names.is_valid(row).then(|| all.next()?).flatten()),
        )),
        false => Arc::new(names.clone()),
    };
    let mut marks = blob.metadata().clone();
    marks.retain(|key, _| key == TRANSFORMED);
    marks.insert(FILES_FROM.to_owned(), urls.unwrap_or_default().to_owned());
    (Field::new(blob.name(), column.data_type().clone(), true).with_metadata(marks), column)
}

pub(crate) fn holds_file_names(field: &Field) -> bool {
    field.metadata().contains_key(FILES_FROM)
}

pub fn columns_of(rows: &RecordBatch) -> impl Iterator<Item = (Field, ArrayRef)> {
    let fields = rows.schema_ref().fields().iter().map(|field| field.as_ref().clone());
    fields.zip(rows.columns().iter().cloned())
}

pub fn batch_of(
    columns: impl IntoIterator<Item = (Field, ArrayRef)>,
) -> Result<RecordBatch, ArrowError> {
    let (fields, columns): (Vec<_>, _) = columns.into_iter().unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)
}

/// For each listed row, whether it has a sample.
pub fn has_sample(rows: &RecordBatch) -> BooleanArray {
    let files: Vec<_> = columns_of(rows).filter(|it| holds_file_names(&it.0)).collect();
    (0..rows.num_rows()).map(|row| Some(files.iter().any(|it| it.1.is_valid(row)))).collect()
}

/// The listed rows that have a sample.
pub fn samples_in(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    filter_record_batch(rows, &has_sample(rows))
}

/// The listed rows that have none.
pub(crate) fn skipped_in(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    filter_record_batch(rows, &BooleanArray::from(!has_sample(rows).values()))
}

/// The key of each listed row.
pub fn keys_in(rows: &RecordBatch) -> Result<impl Iterator<Item = &str>, ColumnError> {
    let keys = rows.column(column::find(rows.schema_ref(), KEY)?.0).as_string_opt::<i32>();
    Ok(keys.into_iter().flatten().map(Option::unwrap_or_default))
}

/// For each listed row, whether it has a sample or a reason why not. Others had no URL.
pub fn has_sample_or_error(rows: &RecordBatch) -> BooleanArray {
    let files = rows.schema_ref().fields().iter().filter(|field| holds_file_names(field));
    let names =
        files.flat_map(|it| [it.name().clone(), SideColumn::Error.field(it.name()).name().clone()]);
    let columns: Vec<_> = names.filter_map(|name| rows.column_by_name(&name)).collect();
    (0..rows.num_rows()).map(|row| Some(columns.iter().any(|it| it.is_valid(row)))).collect()
}

/// Adds the column [`SHARD`].
pub(crate) fn with_shard(rows: &RecordBatch, shard: &str) -> Result<RecordBatch, ArrowError> {
    let names: StringArray =
        has_sample(rows).values().iter().map(|it| it.then_some(shard)).collect();
    let column = (Field::new(SHARD, DataType::Utf8, true), Arc::new(names) as _);
    batch_of(columns_of(rows).chain([column]))
}

/// The columns as JSON Lines. Without a column there are no lines.
pub fn json_lines(columns: &[(Field, ArrayRef)]) -> Result<Bytes, TaskError> {
    if columns.is_empty() {
        return Ok(Bytes::new());
    }
    let mut cast = Vec::new();
    for (field, values) in columns {
        // JSON has only text keys.
        let kind = match arrays::shape(field) {
            (_, Some(_), value) => {
                let key = Field::new("key", DataType::Utf8, false);
                Field::new_map("", "entries", key, value.clone(), false, true).data_type().clone()
            }
            _ => field.data_type().clone(),
        };
        let values = cast_strictly(values, &kind).map_err(ColumnError::at(field.name()))?;
        cast.push((field.name(), values));
    }
    let builder =
        WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(PlainFloats));
    let mut writer = builder.build::<_, LineDelimited>(Vec::new());
    writer.write(&RecordBatch::try_from_iter(cast)?)?;
    writer.finish()?;
    Ok(writer.into_inner().into())
}

/// Encodes rows for a draft. Parquet cannot be appended to, so a draft is a series of IPC streams.
pub fn encode(rows: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    writer.into_inner()
}

/// Calls `visit` with each batch of a draft that [`encode`] made of listed rows.
pub(crate) fn for_each_batch(
    draft: DraftReader,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    read_batches(draft, true, visit)
}

/// The same for rows with any columns.
pub fn for_each_plain_batch(
    draft: DraftReader,
    visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    read_batches(draft, false, visit)
}

fn read_batches(
    mut draft: DraftReader,
    are_listed: bool,
    mut visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    while draft.unread() > 0 {
        let stream = read_stream(&mut draft, are_listed)?;
        let batches =
            decode(|| Ok(StreamReader::try_new(&*stream, None)?.collect::<Result<_, _>>()?));
        for rows in batches.map_err(|why| draft.fault(why))? {
            if are_listed && !rows.schema_ref().fields().iter().all(|field| has_its_type(field)) {
                return Err(draft.fault("a column's type in it is wrong").into());
            }
            visit(rows)?;
        }
    }
    Ok(())
}

fn has_its_type(field: &Field) -> bool {
    match field.data_type() {
        DataType::List(name) if name.data_type() == &DataType::Utf8 => true,
        kind => kind == &DataType::Utf8 || !holds_file_names(field),
    }
}

/// The next IPC stream. Arrow's reader would allocate whatever a damaged length asks for.
fn read_stream(draft: &mut DraftReader, has_keys: bool) -> io::Result<Vec<u8>> {
    let mut stream = Vec::new();
    let read = |draft: &mut DraftReader, stream: &mut Vec<u8>, count: u64| {
        if count > draft.unread() {
            return Err(draft.fault("a length in it is wrong"));
        }
        draft.take(count).read_to_end(stream).map(|count| stream.len() - count)
    };
    loop {
        let start = read(draft, &mut stream, 8)?;
        let length = match stream[start..] {
            [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0] => return Ok(stream),
            [0xff, 0xff, 0xff, 0xff, a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
            _ => return Err(draft.fault("a marker in it is wrong")),
        };
        let start = read(draft, &mut stream, length.into())?;
        let message = arrow_ipc::root_as_message(&stream[start..]).map_err(|it| draft.fault(it))?;
        let batch = message.header_as_dictionary_batch().and_then(|it| it.data());
        let (rows, body) = (message.header_as_record_batch(), message.bodyLength().cast_unsigned());
        // A row's key takes room.
        if batch.or(rows).is_some_and(|it| it.compression().is_some())
            || rows.is_some_and(|it| has_keys && it.length().cast_unsigned() > body)
        {
            return Err(draft.fault("a header in it is wrong"));
        }
        read(draft, &mut stream, body)?;
    }
}

/// Arrow and Parquet panic on some damage, which only a checksum would have shown sooner.
fn decode(
    read: impl FnOnce() -> Result<Vec<RecordBatch>, BoxError>,
) -> Result<Vec<RecordBatch>, BoxError> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("it is damaged".into()))
}

/// Reads a finished index file, and checks its checksum. It blocks.
pub(crate) fn open_file(
    folder: &Folder,
    name: &str,
) -> Result<ParquetRecordBatchReaderBuilder<Bytes>, BoxError> {
    let bytes = folder.read_if_present(name).map_err(|it| it.cause)?.ok_or("it is gone")?;
    if checksum(Hasher::new(), &bytes).is_some_and(|(at, crc)| !bytes[at..].starts_with(&crc)) {
        return Err("its checksum is wrong".into());
    }
    Ok(ParquetRecordBatchReaderBuilder::try_new(bytes)?)
}

/// The rows of a finished index file. It blocks.
pub fn read_file(folder: &Folder, name: &str) -> Result<Vec<RecordBatch>, BoxError> {
    let read = || Ok(open_file(folder, name)?.build()?.collect::<Result<_, _>>()?);
    let path = folder.root().join(name);
    let remedy = "if it is damaged or gone, restore it or use a new folder";
    decode(read)
        .map_err(|why| format!("cannot read the index {} ({why}); {remedy}", path.display()).into())
}

/// Where a file's checksum is in its `end`, and what it must be. `crc` covers the bytes before `end`.
/// The files of earlier releases have none.
fn checksum(mut crc: Hasher, end: &[u8]) -> Option<(usize, Vec<u8>)> {
    let mark = end.windows(CRC_MARK.len() + 8).rposition(|it| it.starts_with(CRC_MARK.as_bytes()));
    let at = mark? + CRC_MARK.len();
    crc.update(&end[..at]);
    crc.update(&end[at + 8..]);
    Some((at, format!("{:08x}", crc.finalize()).into()))
}

/// Sums a Parquet file, and holds back its end for the checksum to go in.
struct Summed {
    file: WholeFile,
    crc: Hasher,
    end: Option<Vec<u8>>,
}

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.end {
            Some(end) => end.write(bytes),
            None => self.file.write(bytes).inspect(|count| self.crc.update(&bytes[..*count])),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Refuses rows of a type that Parquet cannot hold, by writing the first to nowhere.
pub fn expect_fit_for_parquet(rows: &RecordBatch) -> Result<(), ExportError> {
    for (field, values) in columns_of(&rows.slice(0, rows.num_rows().min(1))) {
        let write = |field: Field| {
            // The writer panics on one.
            let schema = Schema::new([Arc::new(field.clone())]);
            if schema
                .flattened_fields()
                .iter()
                .any(|it| matches!(it.data_type(), DataType::Union(..)))
            {
                return Err("it holds a union, such as an enum with data".into());
            }
            let row = batch_of([(field, values)])?;
            let mut writer = ArrowWriter::try_new(io::sink(), row.schema(), None)?;
            writer.write(&row)?;
            Ok::<_, BoxError>(writer.close()?)
        };
        let name = field.name().clone();
        write(field).map_err(|why| {
            ColumnError::new(
                &name,
                format!("Parquet cannot hold it ({why}); convert it, or write JSON Lines"),
            )
        })?;
    }
    Ok(())
}

/// A Parquet file that is created at its first row unless it `may_be_empty`, and appears when it is
/// finished. It blocks.
pub struct ParquetFile<'a> {
    folder: &'a Folder,
    name: &'a str,
    writer: Option<ArrowWriter<Summed>>,
    pub may_be_empty: bool,
}

impl<'a> ParquetFile<'a> {
    pub fn new(folder: &'a Folder, name: &'a str) -> Self {
        Self { folder, name, writer: None, may_be_empty: false }
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<(), ExportError> {
        if rows.num_rows() == 0 && !self.may_be_empty {
            return Ok(());
        }
        let fault = self.fault();
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => {
                let zstd = Compression::ZSTD(Default::default());
                let properties = WriterProperties::builder().set_compression(zstd);
                let file =
                    Summed { file: self.folder.create(self.name)?, crc: Hasher::new(), end: None };
                none.insert(
                    ArrowWriter::try_new(file, rows.schema(), Some(properties.build()))
                        .map_err(&fault)?,
                )
            }
        };
        writer.write(rows).map_err(&fault)?;
        if writer.in_progress_size() >= ROW_GROUP_BYTES {
            writer.flush().map_err(&fault)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<(), ExportError> {
        let fault = self.fault();
        let Some(mut writer) = self.writer else { return Ok(()) };
        writer.flush().map_err(&fault)?;
        let blank = format!("{CRC_MARK}00000000");
        writer.append_key_value_metadata(KeyValue::new("blobflow.checksum".to_owned(), blank));
        writer.inner_mut().end = Some(Vec::new());
        let Summed { mut file, crc, end } = writer.into_inner().map_err(&fault)?;
        let mut end = end.unwrap_or_default();
        if let Some((at, crc)) = checksum(crc, &end) {
            end[at..][..crc.len()].copy_from_slice(&crc);
        }
        file.write_all(&end).map_err(|error| fault(error.into()))?;
        Ok(file.finish()?)
    }

    fn fault(&self) -> impl Fn(ParquetError) -> ExportError + use<> {
        let path = self.folder.root().join(self.name);
        move |error| ExportError::output(&path)(io::Error::other(error))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::RecordBatchOptions;
    use arrow_schema::Schema;
    use blobflow_storage::{Draft, Folder};

    use super::*;

    fn fault_in(rows: RecordBatch) -> String {
        let (bytes, folder) = (encode(&rows).unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("rows"), &bytes).unwrap();
        let draft = Draft::of(vec![("rows".into(), bytes.len() as u64)]);
        let error = for_each_batch(draft.reader(&Folder::local(folder.path())), |_| Ok(()));
        format!("{:?}", error.unwrap_err())
    }

    #[test]
    fn a_draft_with_more_rows_than_bytes_or_names_that_are_no_text_is_damaged() {
        let count = RecordBatchOptions::new().with_row_count(Some(1 << 32));
        let rows = RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &count);
        assert!(fault_in(rows.unwrap()).contains("a header in it is wrong"));

        let mark = [(FILES_FROM.to_owned(), String::new())];
        let field = Field::new("blob", DataType::Boolean, true).with_metadata(mark.into());
        let rows = batch_of([(field, Arc::new(BooleanArray::from(vec![true])) as _)]);
        assert!(fault_in(rows.unwrap()).contains("a column's type in it is wrong"));
    }
}
