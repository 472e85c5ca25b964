//! Turns a table's rows into samples.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_schema::Schema;
use arrow_select::filter::{filter, filter_record_batch};
use blobflow_blob::{Descriptor, SOURCE_OPTION, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{ColumnReader, ColumnTransform, Transformer};
use blobflow_lists::RowFilter;
use blobflow_runtime::TaskError;
use blobflow_shards::sample::key::{KeyColumn, numbered};
use blobflow_shards::sample::naming::{Blob, Media, SampleMaker, expect_text};
use blobflow_shards::sample::{Content, HEAD_BYTES, StoredBlob, kind_of};
use blobflow_shards::{ExportError, Sample};
use blobflow_table::{ErasedRows, ResolveError, Resolver, Scan, descriptors};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use serde_json::json;

use super::Export;
use super::transforming::transform_column;

/// One batch of samples holds about this many bytes. A larger BLOB is streamed.
const STEP_BYTES: u64 = 8 << 20;

/// A row's BLOBs by column, each with its position in the column's value.
type Descriptors = Vec<Vec<(usize, Descriptor)>>;

/// Which of the table's columns give a sample's key, files and caption. The numbers are column
/// indexes in the scan.
pub(super) struct Shape {
    pub scan: Scan,
    /// The settings as text, so that a resume with other settings can be refused.
    pub settings: String,
    pub export: Export,
    /// One for each of the maker's BLOB columns.
    transforms: Vec<Option<ColumnTransform>>,
    resolver: Resolver,
    maker: SampleMaker,
    plain: Vec<usize>,
    key: Option<usize>,
}

impl Shape {
    /// Without a choice of columns, it exports those in `first_columns`, or else all.
    pub(super) async fn new(
        export: &Export,
        first_columns: Option<&[String]>,
    ) -> Result<(Self, ErasedRows), ExportError> {
        let whole = Scan::open(&export.table).await.map_err(ExportError::read)?;
        let erased = ErasedRows::of(&whole).await.map_err(ExportError::read)?;
        let (schema, blobs) = (whole.schema().clone(), whole.blob_columns());
        let find = |name: &String| find_column(&schema, name);
        let columns = export.columns.as_deref().or(first_columns);
        let (chosen_plain, chosen_blobs) = chosen_columns(&whole, columns)?;
        let mut read = Vec::new();
        let mut place = |column: usize| {
            read.iter().position(|it| *it == column).unwrap_or_else(|| {
                read.push(column);
                read.len() - 1
            })
        };
        let mut plain: Vec<_> = chosen_plain.into_iter().map(&mut place).collect();
        plain.sort_unstable();
        plain.dedup();
        let (mut media, options) = (Vec::new(), whole.definition().options());
        for blob in chosen_blobs {
            let field = schema.field(blob);
            let source = options.get(&format!("{SOURCE_OPTION}{}", field.name()));
            let urls =
                source.and_then(|name| schema.column_with_name(name)).and_then(|(at, from)| {
                    Some((place(at), ColumnReader::new(from, field, false).ok()?))
                });
            media.push(Media::new(field, place(blob), urls));
        }
        if media.is_empty() {
            return Err(ExportError::Refused("the table has no BLOB column to export".into()));
        }
        let mut transforms = vec![None; media.len()];
        for (name, transform) in &export.transforms {
            let nth = media.iter().position(|it| column::is_same(it.field.name(), name));
            let nth = nth.ok_or_else(|| ColumnError::new(name, "it is no exported BLOB column"))?;
            transforms[nth] = Some(transform.clone());
        }
        let filtered = export.filter.iter().flat_map(RowFilter::columns);
        let filtered = filtered
            .chain(erased.columns(&whole))
            .chain(whole.definition().primary_keys())
            .cloned();
        for name in filtered.chain(export.transforms.iter().flat_map(|it| it.1.reads())) {
            place(find(&name)?);
        }
        let mut text_column = |name: &String| match find(name)? {
            at if blobs.contains(&at) => Err(ColumnError::new(name, "it holds no text or number")),
            at => expect_text(schema.field(at)).map(|()| place(at)),
        };
        let samples = &export.samples;
        let key = samples.key.as_ref().map(&mut text_column).transpose()?;
        let caption = samples.caption.as_ref().map(&mut text_column).transpose()?;
        let scan = whole
            .project(read.iter().map(|at| schema.field(*at).name()))
            .map_err(ExportError::read)?;
        let (table, extension) = (export.table.name(), samples.checked_extension()?);
        let checked = export.filter.as_ref().map(|filter| filter.check(scan.schema()));
        checked.transpose().map_err(|error| ExportError::Refused(error.to_string()))?;
        let mut settings =
            json!([table, export.columns, samples.key, samples.caption, extension]).to_string();
        // Later settings are appended only if they are used, so that older exports still resume.
        settings.extend(export.filter.iter().map(|filter| format!(" where {filter}")));
        settings.extend(export.transforms.iter().map(|it| format!(" {}={}", it.0, it.1.recipe())));
        let resolver = Resolver::open(&export.table).await.map_err(ExportError::read)?;
        let (maker, export) = (SampleMaker::new(media, caption, samples)?, export.clone());
        Ok((Self { scan, settings, export, transforms, resolver, maker, plain, key }, erased))
    }

    pub(super) fn key_column(&self) -> Option<KeyColumn> {
        self.key.map(|at| KeyColumn::new(self.scan.schema().field(at).name()))
    }

    /// The keys of those rows that give a sample.
    pub(super) fn keys_of(&self, rows: &RecordBatch) -> Result<ArrayRef, TaskError> {
        let with_blob: Vec<_> = (0..rows.num_rows()).map(|row| self.has_blob(rows, row)).collect();
        Ok(filter(rows.column(self.key.unwrap_or_default()), &with_blob.into())?)
    }

    pub(super) fn matches(&self, rows: &RecordBatch) -> Result<BooleanArray, TaskError> {
        let all = || Ok(vec![true; rows.num_rows()].into());
        Ok(self.export.filter.as_ref().map_or_else(all, |filter| filter.matches(rows))?)
    }

    fn has_blob(&self, rows: &RecordBatch, row: usize) -> bool {
        let mut values =
            self.maker.media.iter().map(|it| arrays::positions(rows.column(it.at), row));
        values.any(|value| value.is_ok_and(|it| it.elements().next().is_some()))
    }

    /// Makes samples of as many leading rows as fit in a step, but of no more than `most` rows that
    /// have a BLOB. Returns them, skipped ones included, and how many rows it has passed.
    pub(super) async fn samples(
        &self,
        rows: &RecordBatch,
        matches: &BooleanArray,
        first_number: u64,
        mut most: u64,
        keys: &mut Option<KeyColumn>,
        transformer: &Transformer,
    ) -> Result<(Vec<Sample>, usize), TaskError> {
        let (mut found, mut names, mut size) = (Vec::new(), Vec::new(), 0);
        let mut count = 0;
        while count < rows.num_rows() && size < STEP_BYTES && most > 0 {
            let row = count;
            count += 1;
            if !matches.value(row) {
                continue;
            }
            let blobs = self.descriptors(rows, row)?;
            let lengths = blobs.iter().flatten().map(|it| it.1.length().unwrap_or(STEP_BYTES));
            size += lengths.sum::<u64>();
            let has_blob = blobs.iter().any(|column| !column.is_empty());
            most -= u64::from(has_blob);
            names.push(match keys.as_mut().zip(self.key) {
                Some((keys, at)) if has_blob => keys.key(rows.column(at), row)?,
                // A skipped row needs no valid key.
                Some((keys, at)) => keys.key(rows.column(at), row).unwrap_or_default(),
                None => numbered(first_number + row as u64),
            });
            found.push(blobs);
        }
        let rows = filter_record_batch(&rows.slice(0, count), &matches.slice(0, count))?;
        let column = |at: &usize| (rows.schema_ref().field(*at).clone(), rows.column(*at).clone());
        let mut record = self.plain.iter().map(column).collect();
        let mut blobs = self.read(found).await?;
        for (nth, (media, transform)) in self.maker.media.iter().zip(&self.transforms).enumerate() {
            let Some(transform) = transform else { continue };
            let values = blobs.iter_mut().map(|row| &mut row[nth]).collect();
            transform_column((transformer, transform), media, &rows, values, &mut record).await?;
        }
        Ok((self.maker.samples(&rows, record, names, blobs)?, count))
    }

    fn descriptors(&self, rows: &RecordBatch, row: usize) -> Result<Descriptors, TaskError> {
        let of_column = |media: &Media| {
            let mut value = descriptors(rows.column(media.at), row)?;
            Ok(value.positions_mut().map(|(position, blob)| (position, blob.clone())).collect())
        };
        self.maker.media.iter().map(of_column).collect()
    }

    async fn read(&self, found: Vec<Descriptors>) -> Result<Vec<Vec<Vec<Blob>>>, TaskError> {
        // A BLOB that does not fit in memory is streamed later, so only its start is read here.
        let mut room = 2 * STEP_BYTES;
        let mut fits = |blob: &Descriptor| {
            let length = blob.length().unwrap_or(0);
            let fits = length <= HEAD_BYTES.max(room.min(STEP_BYTES));
            room = room.saturating_sub(if fits { length } else { 0 });
            fits
        };
        let all: Vec<_> = found.iter().flatten().flatten().map(|it| (&it.1, fits(&it.1))).collect();
        let small: Vec<_> = all.iter().filter(|it| it.1).map(|it| it.0.clone()).collect();
        let (mut small, mut bodies) =
            (self.resolver.read_all(&small).await?.into_iter(), Vec::new());
        for (blob, fits) in all {
            bodies.push(match fits {
                true => small.next().flatten(),
                false => Some(self.resolver.read_range(blob, 0..HEAD_BYTES).await?),
            });
        }
        let mut bodies = bodies.into_iter();
        let mut blob_of = |(position, blob): (usize, Descriptor)| -> Result<Blob, TaskError> {
            let missing = || ResolveError::Missing(blob.uri().to_owned());
            let bytes = bodies.next().flatten().ok_or_else(missing)?;
            let kind = kind_of(&bytes);
            let content = match blob.length().filter(|it| *it > bytes.len() as u64) {
                Some(length) => {
                    Content::Stored(Arc::new(InTable(self.resolver.clone(), blob)), length)
                }
                None => Content::Bytes(bytes),
            };
            Ok(Blob { position, kind, content })
        };
        let row_of = |row: Descriptors| {
            row.into_iter().map(|column| column.into_iter().map(&mut blob_of).collect()).collect()
        };
        found.into_iter().map(row_of).collect()
    }
}

#[derive(Debug)]
struct InTable(Resolver, Descriptor);

impl StoredBlob for InTable {
    fn chunks(self: Arc<Self>) -> BoxStream<'static, Result<Bytes, TaskError>> {
        async move { self.0.stream(&self.1).await }.try_flatten_stream().err_into().boxed()
    }
}

fn find_column(schema: &Schema, name: &str) -> Result<usize, ColumnError> {
    let problem = || format!("the table lacks it, and has {}", column::names(schema));
    column::position(schema, name.trim()).ok_or_else(|| ColumnError::new(name, problem()))
}

/// The indexes of the plain columns and of the BLOB columns that `names` stands for.
pub(super) fn chosen_columns(
    scan: &Scan,
    names: Option<&[String]>,
) -> Result<(Vec<usize>, Vec<usize>), ColumnError> {
    let (schema, mut blobs) = (scan.schema(), scan.blob_columns().to_vec());
    let chosen: Vec<_> = match names {
        Some(names) => names.iter().map(|it| find_column(schema, it)).collect::<Result<_, _>>()?,
        None => (0..schema.fields().len()).collect(),
    };
    let plain = chosen.iter().copied().filter(|it| !blobs.contains(it)).collect();
    if blobs.iter().any(|it| chosen.contains(it)) {
        blobs.retain(|it| chosen.contains(it));
    }
    Ok((plain, blobs))
}
