//! Lists the samples of a shard from the shard itself.
//!
//! Exports of earlier releases have no index, and their downloads have one without ranges.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_json::ReaderBuilder;
use arrow_json::reader::infer_json_schema_from_iterator;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::arrays;
use blobflow_runtime::{BoxError, lock};
use blobflow_storage::Folder;
use percent_encoding::percent_decode_str;

use super::listing::{Container, ShardFile};
use crate::format::layout::METADATA;
use crate::format::{contents, parquet_reader};
use crate::index::{self, FILES_FROM, KEY, SHARD, holds_file_names};
use crate::ranges::{self, FileRange, Ranges};

/// A Parquet shard's bytes are read this many rows at a time.
const PARQUET_ROWS: usize = 16;
const BATCH_ROWS: usize = 1024;

pub(crate) struct Unindexed {
    folder: Folder,
    /// The files at the top of a flat folder, which all its shards share.
    top: Mutex<Option<Arc<Ranges>>>,
}

/// The files that share a key.
struct FoundSample {
    key: String,
    /// The content of `KEY.json`.
    record: Vec<u8>,
    /// The names of the other files.
    files: Vec<String>,
}

impl FoundSample {
    /// Each BLOB's file, with its column unless that is the only one, and whether that is a collection.
    fn blobs(&self) -> impl Iterator<Item = (&str, Option<String>, bool)> {
        self.files.iter().filter_map(|name| match name.split('.').collect::<Vec<_>>()[1..] {
            ["txt"] if self.files.len() > 1 => None,
            [] => None,
            [_] => Some((&**name, None, false)),
            [label, ref rest @ ..] => Some((
                &**name,
                Some(percent_decode_str(label).decode_utf8_lossy().into()),
                rest.len() > 1,
            )),
        })
    }
}

impl Unindexed {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), top: Mutex::default() }
    }

    /// Where each of the shard's files lies.
    pub fn ranges(&self, shard: &ShardFile) -> Result<Arc<Ranges>, BoxError> {
        match shard.container {
            Container::Tar => Ok(self.samples(shard, false)?.1),
            Container::Parquet => Ok(self.of_parquet(shard)?.1),
            Container::Files => {
                let mut top = lock(&self.top);
                if let Some(known) = &*top {
                    return Ok(known.clone());
                }
                let files = self
                    .folder
                    .sizes_in(shard.name.trim_start_matches('.'))
                    .map_err(|it| it.cause)?;
                let whole = |(name, size)| (name, FileRange { offset: 0, size, crc: None });
                let all = Arc::new(files.into_iter().map(whole).collect::<Ranges>());
                *top = (shard.name == ".").then(|| all.clone());
                Ok(all)
            }
            Container::Gone => Err("it is gone".into()),
        }
    }

    /// The columns that an index of the shard would have.
    pub fn schema(&self, shard: &ShardFile) -> Result<SchemaRef, BoxError> {
        if shard.container == Container::Parquet {
            let schema = parquet_reader::open(&self.folder, &shard.name)?.schema().clone();
            return Ok(with_file_names(&RecordBatch::new_empty(schema))?.0.schema());
        }
        let samples = self.samples(shard, true)?.0;
        let records = samples.iter().map(|it| {
            serde_json::from_slice::<serde_json::Value>(&it.record)
                .map_err(|it| arrow_schema::ArrowError::JsonError(it.to_string()))
        });
        let typed = |field: &Arc<Field>| match field.data_type() {
            DataType::Null => Field::new(field.name(), DataType::Utf8, true),
            _ => field.as_ref().clone(),
        };
        let mut fields: Vec<_> =
            infer_json_schema_from_iterator(records)?.fields().iter().map(typed).collect();
        // The files of a sole BLOB column do not name it, but the columns beside it do.
        let beside = fields.iter().find_map(|it| it.name().strip_suffix("_error"));
        let blobs: Vec<_> = samples.iter().flat_map(FoundSample::blobs).collect();
        let sole = blobs
            .iter()
            .find_map(|it| it.1.clone())
            .or(beside.map(Into::into))
            .unwrap_or("blob".into());
        let blobs: BTreeMap<_, _> =
            blobs.into_iter().map(|it| (it.1.unwrap_or_else(|| sole.clone()), it.2)).collect();
        fields.retain(|field| !blobs.contains_key(field.name()));
        for (name, is_list) in blobs {
            let kind =
                if is_list { DataType::new_list(DataType::Utf8, true) } else { DataType::Utf8 };
            fields.push(naming_files(&name, kind));
        }
        Ok(Schema::new(fields).into())
    }

    /// The shard's rows as an index with the columns `listed` would have them, and their ranges.
    pub fn rows(
        &self,
        shard: &ShardFile,
        listed: &Schema,
    ) -> Result<(Vec<RecordBatch>, Arc<Ranges>), BoxError> {
        if shard.container == Container::Parquet {
            return self.of_parquet(shard);
        }
        let (samples, ranges) = self.samples(shard, true)?;
        let batches = samples.chunks(BATCH_ROWS).map(|samples| listed_rows(samples, listed));
        Ok((batches.collect::<Result<_, _>>()?, ranges))
    }

    fn samples(
        &self,
        shard: &ShardFile,
        reads_records: bool,
    ) -> Result<(Vec<FoundSample>, Arc<Ranges>), BoxError> {
        let mut samples = Vec::<FoundSample>::new();
        let mut add = |name: &str, read: &mut dyn FnMut() -> Result<Vec<u8>, BoxError>| {
            let (key, extension) = name.split_once('.').unwrap_or((name, ""));
            let sample = match samples.last_mut().filter(|last| last.key == key) {
                Some(last) => last,
                None => samples.push_mut(FoundSample {
                    key: key.into(),
                    record: b"{}".into(),
                    files: Vec::new(),
                }),
            };
            match extension {
                "json" if reads_records => sample.record = read()?,
                _ => sample.files.push(name.to_owned()),
            }
            Ok::<_, BoxError>(())
        };
        let ranges = if shard.container == Container::Tar {
            let mut ranges = Ranges::new();
            contents::of_tar(&self.folder, &shard.name, &mut |name, range, bytes| {
                add(&name, &mut || {
                    let mut record = Vec::new();
                    Ok(bytes.read_to_end(&mut record).map(|_| record)?)
                })?;
                ranges.insert(name, range);
                Ok(())
            })?;
            Arc::new(ranges)
        } else {
            let (ranges, folder) =
                (self.ranges(shard)?, self.folder.subfolder(shard.name.trim_start_matches('.')));
            let mut names: Vec<_> =
                ranges.keys().filter(|it| !it.starts_with('.') && *it != METADATA).collect();
            // The elements of an ARRAY are numbered without leading zeros.
            names.sort_by_cached_key(|name| {
                let mut parts = name.split('.');
                (
                    parts.next(),
                    parts.next(),
                    parts.next().and_then(|it| it.parse::<u64>().ok()),
                    *name,
                )
            });
            for name in names {
                add(name, &mut || {
                    Ok(folder
                        .read_if_present(name)
                        .map_err(|it| it.cause)?
                        .ok_or("a file is gone")?
                        .into())
                })?;
            }
            ranges
        };
        Ok((samples, ranges))
    }

    fn of_parquet(&self, shard: &ShardFile) -> Result<(Vec<RecordBatch>, Arc<Ranges>), BoxError> {
        let file = parquet_reader::open(&self.folder, &shard.name)?;
        let (footer, mut batches, mut files) = (file.metadata().clone(), Vec::new(), Vec::new());
        for (nth, rows) in file.with_batch_size(PARQUET_ROWS).build()?.enumerate() {
            let (rows, sizes) = with_file_names(&rows?)?;
            files.extend(ranges::files_in(&rows, (nth * PARQUET_ROWS) as u64).into_iter().map(
                |mut file| {
                    file.range =
                        sizes.get(&file.name).map(|&size| FileRange { offset: 0, size, crc: None });
                    file
                },
            ));
            batches.push(rows);
        }
        let ranges = contents::of_parquet(&footer, &files).ok_or("blobflow did not write it")?;
        let join =
            |some: &[RecordBatch]| arrow_select::concat::concat_batches(some[0].schema_ref(), some);
        Ok((
            batches.chunks(BATCH_ROWS / PARQUET_ROWS).map(join).collect::<Result<_, _>>()?,
            ranges.into(),
        ))
    }
}

fn naming_files(name: &str, kind: DataType) -> Field {
    Field::new(name, kind, true).with_metadata([(FILES_FROM.to_owned(), String::new())].into())
}

fn listed_rows(samples: &[FoundSample], listed: &Schema) -> Result<RecordBatch, BoxError> {
    let fields = listed.fields().iter().filter(|it| ![KEY, SHARD].contains(&&**it.name()));
    let (blobs, plain): (Vec<_>, Vec<_>) = fields.cloned().partition(|it| holds_file_names(it));
    let mut columns = Vec::new();
    if !plain.is_empty() {
        let reader = ReaderBuilder::new(Schema::new(plain).into()).with_coerce_primitive(true);
        let mut records = reader.with_batch_size(samples.len() + 1).build_decoder()?;
        samples.iter().try_for_each(|sample| records.decode(&sample.record).map(drop))?;
        columns.extend(records.flush()?.iter().flat_map(index::columns_of));
    }
    columns.push((
        index::key_field(),
        Arc::new(StringArray::from_iter_values(samples.iter().map(|it| &it.key))),
    ));
    for blob in blobs {
        let mut names = ListBuilder::new(StringBuilder::new());
        for sample in samples {
            let own =
                sample.blobs().filter(|it| it.1.as_ref().is_none_or(|name| name == blob.name()));
            let own: Vec<_> = own
                .map(|it| Some(it.0))
                .take(if blob.data_type().is_nested() { usize::MAX } else { 1 })
                .collect();
            names.append_option((!own.is_empty()).then_some(own));
        }
        columns.push(index::file_names(&blob, None, names.finish()));
    }
    Ok(index::batch_of(columns)?)
}

/// Replaces each struct of `bytes` and `path` in a Parquet shard's rows by the path. Also gives the
/// size for each path.
fn with_file_names(rows: &RecordBatch) -> Result<(RecordBatch, HashMap<String, u64>), BoxError> {
    let (mut columns, mut sizes) = (Vec::new(), HashMap::new());
    // The BLOB columns come after the key.
    let key = rows.schema_ref().index_of(KEY).map_err(|_| "blobflow did not write it")?;
    for (at, (field, values)) in index::columns_of(rows).enumerate() {
        let files = arrays::elements(&values).as_struct_opt().filter(|_| at > key);
        let Some([bytes, paths]) = files.map(|it| it.columns()) else {
            columns.push((field, values));
            continue;
        };
        let pairs = paths
            .as_string_opt::<i32>()
            .into_iter()
            .flatten()
            .zip(bytes.as_binary_opt::<i32>().into_iter().flatten());
        sizes.extend(
            pairs.filter_map(|(path, bytes)| Some((path?.to_owned(), bytes?.len() as u64))),
        );
        let names: ArrayRef = arrays::replace_elements(&values, paths.clone())?;
        columns.push((naming_files(field.name(), names.data_type().clone()), names));
    }
    Ok((index::batch_of(columns)?, sizes))
}
