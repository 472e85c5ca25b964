//! Writes a data file of a primary-key table from rows that already have sequence numbers. The
//! `paimon` crate's writer would give them new ones.

use std::sync::Arc;
use std::time::SystemTime;

use arrow_array::cast::AsArray;
use arrow_array::types::Int8Type;
use arrow_array::{ArrayRef, BooleanArray, Int8Array, RecordBatch};
use arrow_schema::{DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use blobflow_columns::batch::cast_strictly;
use blobflow_runtime::BoxError;
use paimon::arrow::build_target_arrow_schema;
use paimon::io::FileWrite;
use paimon::spec::{BinaryRow, DataField, DataFileMeta, extract_datum_from_arrow};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::row_writer::{DICTIONARY, row_group_bytes, with_defaults};
use crate::base::batch_size::width;
use crate::base::names::name_of;
use crate::base::stats::Bounds;

/// The `file_source` of a file that a compaction wrote.
pub(crate) const FROM_COMPACTION: Option<i32> = Some(1);

/// The entry of a new file at `path` that replaces others. What it does not set comes from `like`.
pub(crate) fn rewritten(path: &str, like: &DataFileMeta) -> paimon::Result<DataFileMeta> {
    Ok(DataFileMeta {
        file_name: name_of(path).to_owned(),
        value_stats: Bounds::new(Vec::new()).to_stats()?,
        value_stats_cols: Some(Vec::new()),
        creation_time: Some(SystemTime::now().into()),
        file_source: FROM_COMPACTION,
        extra_files: Vec::new(),
        embedded_index: None,
        external_path: None,
        ..like.clone()
    })
}

/// Takes batches of [versions](crate::read::key_merge), in the order of their keys.
pub(crate) struct KeyFile {
    parquet: ArrowWriter<Vec<u8>>,
    out: Box<dyn FileWrite>,
    stored_schema: SchemaRef,
    fields: Vec<DataField>,
    /// The positions of the key's columns in `fields`.
    keys: Vec<usize>,
    key_bounds: Bounds,
    meta: DataFileMeta,
}

impl KeyFile {
    /// The file takes its level and its range of sequence numbers from `like`.
    pub async fn create(
        table: &paimon::Table,
        path: &str,
        fields: &[DataField],
        like: &DataFileMeta,
    ) -> Result<Self, BoxError> {
        let position = |key: &String| fields.iter().position(|field| field.name() == key);
        let keys: Option<Vec<_>> =
            table.schema().trimmed_primary_keys().iter().map(position).collect();
        let keys = keys.ok_or("the rows lack a column of the primary key")?;
        let stored: Fields =
            build_target_arrow_schema(fields)?.fields().iter().map(stored).collect();
        let stored_schema = Arc::new(Schema::new(stored));
        let table = &with_defaults(table, &stored_schema);
        let dictionary = table.schema().options().get(DICTIONARY);
        let properties = WriterProperties::builder()
            .set_compression(compression(table))
            .set_dictionary_enabled(dictionary.is_none_or(|it| !it.eq_ignore_ascii_case("false")))
            .build();
        let options =
            ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        let (schema_id, like) = (table.schema().id(), rewritten(path, like)?);
        let meta = DataFileMeta { row_count: 0, delete_row_count: Some(0), schema_id, ..like };
        Ok(Self {
            parquet: ArrowWriter::try_new_with_options(Vec::new(), stored_schema.clone(), options)?,
            out: table.file_io().new_output(path)?.writer().await?,
            key_bounds: Bounds::new(keys.iter().map(|at| fields[*at].clone()).collect()),
            fields: fields.to_vec(),
            stored_schema,
            keys,
            meta,
        })
    }

    pub async fn write(&mut self, versions: &RecordBatch) -> Result<(), BoxError> {
        let Some(last) = versions.num_rows().checked_sub(1) else { return Ok(()) };
        let key = |row| {
            BinaryRow::from_arrow(versions, row, &self.keys, &self.fields)
                .map(|key| key.to_serialized_bytes())
        };
        if self.meta.row_count == 0 {
            self.meta.min_key = key(0)?;
        }
        self.meta.max_key = key(last)?;
        for row in 0..=last {
            self.key_bounds.add(|nth, field| {
                extract_datum_from_arrow(versions, row, self.keys[nth], field.data_type())
            })?;
        }
        self.meta.row_count += versions.num_rows() as i64;
        *self.meta.delete_row_count.get_or_insert(0) += are_values(versions).false_count() as i64;

        let columns = versions.columns().iter().zip(self.stored_schema.fields());
        let columns = columns.map(|(column, field)| cast_strictly(column, field.data_type()));
        let columns = columns.collect::<Result<_, _>>()?;
        self.parquet.write(&RecordBatch::try_new(self.stored_schema.clone(), columns)?)?;
        if self.parquet.in_progress_size() >= row_group_bytes(width(&self.stored_schema)) {
            self.parquet.flush()?;
        }
        self.send().await
    }

    /// The file's size so far, roughly.
    pub fn size(&self) -> u64 {
        (self.parquet.bytes_written() + self.parquet.in_progress_size()) as u64
    }

    pub async fn close(mut self) -> Result<DataFileMeta, BoxError> {
        self.parquet.finish()?;
        self.send().await?;
        self.out.close().await?;
        let (file_size, key_stats) = (self.size().cast_signed(), self.key_bounds.to_stats()?);
        Ok(DataFileMeta { file_size, key_stats, ..self.meta })
    }

    /// Moves the encoded bytes from memory to the file.
    async fn send(&mut self) -> Result<(), BoxError> {
        let bytes = std::mem::take(self.parquet.inner_mut());
        if !bytes.is_empty() {
            self.out.write(bytes.into()).await?;
        }
        Ok(())
    }
}

/// For each version, whether it is a value (`+I` or `+U`) and not a tombstone (`-U` or `-D`).
pub(crate) fn are_values(versions: &RecordBatch) -> BooleanArray {
    BooleanArray::from_unary(versions.column(1).as_primitive::<Int8Type>(), |kind| kind % 2 == 0)
}

/// The column of versions' `kinds`, with `-D` in these rows.
pub(crate) fn with_tombstones(kinds: &ArrayRef, rows: &[usize]) -> ArrayRef {
    let mut kinds = kinds.as_primitive::<Int8Type>().values().to_vec();
    rows.iter().for_each(|row| kinds[*row] = 3);
    Arc::new(Int8Array::from(kinds))
}

fn compression(table: &paimon::Table) -> Compression {
    match &*table.schema().core_options().file_compression().to_ascii_lowercase() {
        "none" | "uncompressed" => Compression::UNCOMPRESSED,
        "snappy" => Compression::SNAPPY,
        "lz4" => Compression::LZ4_RAW,
        "gzip" => Compression::GZIP(Default::default()),
        _ => Compression::ZSTD(Default::default()),
    }
}

/// Parquet has no timestamp in seconds, so Paimon stores milliseconds.
fn stored(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::List(item) => DataType::List(stored(item)),
        DataType::Map(entries, is_sorted) => DataType::Map(stored(entries), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(stored).collect()),
        _ => return field.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
