//! Turns a dataset's rows into samples.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_select::filter::filter;
use blobflow_blob::{Place, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{ColumnReader, ColumnTransform, Transformer};
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_shards::index::{KEY, TRANSFORMED};
use blobflow_shards::sample::key::{KeyColumn, numbered};
use blobflow_shards::sample::kind::Kind;
use blobflow_shards::sample::naming::{Blob, Media, SampleMaker, expect_text};
use blobflow_shards::sample::{self, Content, HEAD_BYTES};
use blobflow_shards::{ExportError, Sample};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::transforming::transform_column;
use super::{Export, export_error};
use crate::jobs::error::Error;
use crate::jobs::scan::bodies::StoredBlob;
use crate::jobs::scan::choice::{Choice, Chooser};
use crate::jobs::scan::chosen::{ChosenRows, Cursor};
use crate::jobs::scan::view::View;

/// One batch of samples holds about this many bytes. A larger BLOB is streamed.
const STEP_BYTES: u64 = 8 << 20;

/// A row's BLOBs by column, each with its position in the column's value.
type RowBlobs = Vec<Vec<(usize, StoredBlob)>>;

/// Which of the dataset's columns give a sample's key, files and caption. The numbers are indexes in
/// `read`.
pub(super) struct Shape {
    pub view: Arc<View>,
    /// The columns of the rows that samples are made from.
    pub read: Vec<String>,
    /// The settings as text, so that a resume with other settings can be refused.
    pub settings: String,
    pub export: Export,
    /// One for each of the maker's BLOB columns.
    transforms: Vec<Option<ColumnTransform>>,
    maker: SampleMaker,
    plain: Vec<usize>,
    key: Option<usize>,
}

impl Shape {
    /// Without a choice of columns, it exports those in `first_columns`, or else all.
    pub(super) fn new(
        export: &Export,
        view: Arc<View>,
        first_columns: Option<&[String]>,
    ) -> Result<Self, ExportError> {
        let chosen = match export.columns.as_deref().or(first_columns) {
            Some(names) => names.iter().map(|it| view.column(it)).collect::<Result<_, _>>()?,
            None => view.own_columns(),
        };
        let field = |name: &str| column::find(&view.schema, name).map(|it| it.1);
        let mut read = Vec::new();
        let mut place = |name: &String| {
            read.iter().position(|it| it == name).unwrap_or_else(|| {
                read.push(name.clone());
                read.len() - 1
            })
        };
        let mut plain: Vec<_> =
            chosen.iter().filter(|it| !view.is_blob(it)).map(&mut place).collect();
        plain.sort_unstable();
        plain.dedup();
        let (mut media, exported) = (Vec::new(), view.blobs_among(Some(&chosen)));
        for blob in view.blobs.iter().filter(|it| exported.contains(&it.name)) {
            let own = field(&blob.name)?;
            let urls = blob.urls.as_ref().and_then(|name| {
                Some((place(name), ColumnReader::new(field(name).ok()?, own, false).ok()?))
            });
            let is_transformed = blob.is_transformed
                || export.transforms.iter().any(|it| column::is_same(&it.0, &blob.name));
            let mut marked = own.clone();
            marked.metadata_mut().insert(TRANSFORMED.to_owned(), is_transformed.to_string());
            media.push(Media::new(&marked, place(&blob.name), urls));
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
        for name in export.transforms.iter().flat_map(|it| it.1.reads()) {
            place(&view.column(&name)?);
        }
        let mut text_column = |name: &String| match view.column(name)? {
            found if view.is_blob(&found) => {
                Err(ColumnError::new(name, "it holds no text or number"))
            }
            found => expect_text(field(&found)?).map(|()| place(&found)),
        };
        let (samples, choice) = (&export.samples, &export.choice);
        // The samples of a folder keep their keys and their captions.
        let own_key = view.identity.first().filter(|_| view.table().is_none());
        let key = samples.key.as_ref().or(own_key).map(&mut text_column).transpose()?;
        let own_caption = view.folder().and_then(|it| it.shards.caption.as_ref());
        let own_caption = own_caption.filter(|name| view.column(name).is_ok());
        let caption = samples.caption.as_ref().or(own_caption).map(&mut text_column).transpose()?;
        Chooser::new(&view, &read, choice).map_err(export_error)?;
        // A folder may be named in many ways, and its version is checked.
        let (table, extension) = (view.table().map(|_| &view.name), samples.checked_extension()?);
        let mut settings =
            json!([table, export.columns, samples.key, samples.caption, extension]).to_string();
        // Later settings are appended only if they are used, so that older exports still resume.
        settings.extend(choice.filter.iter().map(|filter| format!(" where {filter}")));
        settings.extend(export.transforms.iter().map(|it| format!(" {}={}", it.0, it.1.recipe())));
        settings.extend(choice.distinct.iter().map(|column| format!(" distinct {column}")));
        settings.extend(choice.shuffle.map(|seed| format!(" shuffle {seed}")));
        settings.extend(choice.part.iter().map(|it| format!(" part {}", json!([it.by, it.range]))));
        let (maker, export) = (SampleMaker::new(media, caption, samples)?, export.clone());
        Ok(Self { view, read, settings, export, transforms, maker, plain, key })
    }

    /// Opens the rows that samples are made from.
    pub(super) async fn chosen(
        &self,
        choice: &Choice,
        cursor: Cursor,
        task: &TaskContext,
    ) -> Result<ChosenRows, Error> {
        let room = (self.export.memory / 4, task.spill_dir());
        match ChosenRows::open(&self.view, &self.read, choice, room, cursor).await {
            Err(error) => Err(self.view.explain(error).await),
            open => open,
        }
    }

    pub(super) fn key_column(&self) -> Option<KeyColumn> {
        let name = &self.read[self.key?];
        let mut keys = KeyColumn::new(name);
        keys.is_escaped = name == KEY && self.view.table().is_none();
        Some(keys)
    }

    /// The keys of those rows that give a sample.
    pub(super) fn keys_of(&self, rows: &RecordBatch) -> Result<ArrayRef, TaskError> {
        let with_blob: Vec<_> =
            (0..rows.num_rows()).map(|row| self.places(rows, row).next().is_some()).collect();
        Ok(filter(rows.column(self.key.unwrap_or_default()), &with_blob.into())?)
    }

    fn places<'a>(&self, rows: &'a RecordBatch, row: usize) -> impl Iterator<Item = Place<'a>> {
        self.maker.media.iter().flat_map(move |it| Place::all_in(rows.column(it.at), row))
    }

    /// How many leading rows fit in a step, with no more than `most` rows that have a BLOB.
    pub(super) fn rows_in_step(&self, rows: &RecordBatch, mut most: u64) -> usize {
        let (mut count, mut size) = (0, 0_u64);
        while count < rows.num_rows() && size < STEP_BYTES && most > 0 {
            size = self
                .places(rows, count)
                .map(|it| self.view.weight_of(it.size))
                .fold(size, u64::saturating_add);
            most -= u64::from(self.places(rows, count).next().is_some());
            count += 1;
        }
        count
    }

    /// Makes a sample of each row, which may be a skipped one.
    pub(super) async fn samples(
        &self,
        rows: &RecordBatch,
        numbers: &[u64],
        keys: &mut Option<KeyColumn>,
        transformer: &Transformer,
    ) -> Result<Vec<Sample>, TaskError> {
        let (mut found, mut names) = (Vec::new(), Vec::new());
        for (row, number) in numbers.iter().enumerate() {
            let blobs = self.blobs_of(rows, row)?;
            let has_blob = blobs.iter().any(|column| !column.is_empty());
            names.push(match keys.as_mut().zip(self.key) {
                Some((keys, at)) if has_blob => keys.key(rows.column(at), row)?,
                // A skipped row needs no valid key.
                Some((keys, at)) => keys.key(rows.column(at), row).unwrap_or_default(),
                None => numbered(*number),
            });
            found.push(blobs);
        }
        let column = |at: &usize| (rows.schema_ref().field(*at).clone(), rows.column(*at).clone());
        let mut record = self.plain.iter().map(column).collect();
        let mut blobs = self.read(found).await?;
        for (nth, (media, transform)) in self.maker.media.iter().zip(&self.transforms).enumerate() {
            let Some(transform) = transform else { continue };
            let values = blobs.iter_mut().map(|row| &mut row[nth]).collect();
            transform_column((transformer, transform), media, rows, values, &mut record).await?;
        }
        self.maker.samples(rows, record, names, blobs)
    }

    fn blobs_of(&self, rows: &RecordBatch, row: usize) -> Result<RowBlobs, TaskError> {
        let of_column = |media: &Media| {
            let (column, mut value) =
                (rows.column(media.at), arrays::positions(rows.column(media.at), row)?);
            Ok(value
                .positions_mut()
                .map(|(position, at)| (position, StoredBlob::at(column, *at)))
                .collect())
        };
        self.maker.media.iter().map(of_column).collect()
    }

    async fn read(&self, found: Vec<RowBlobs>) -> Result<Vec<Vec<Vec<Blob>>>, TaskError> {
        // A BLOB that does not fit in memory is streamed later, so only its start is read here.
        let mut room = 2 * STEP_BYTES;
        let mut fits = |blob: &StoredBlob| {
            let fits = blob.size() <= HEAD_BYTES.max(room.min(STEP_BYTES));
            room = room.saturating_sub(if fits { blob.size() } else { 0 });
            fits
        };
        let all: Vec<_> = found.iter().flatten().flatten().map(|it| (&it.1, fits(&it.1))).collect();
        let small = all.iter().filter(|it| it.1).map(|it| it.0.clone()).collect();
        let (mut small, mut bodies) = (self.view.read_all(small).await?.into_iter(), Vec::new());
        for (blob, fits) in all {
            bodies.push(match fits {
                true => small.next().unwrap_or_default(),
                false => self.view.read_head(blob, HEAD_BYTES).await?,
            });
        }
        let mut bodies = bodies.into_iter();
        let mut blob_of = |(position, blob): (usize, StoredBlob)| {
            let (bytes, size) = (bodies.next().unwrap_or_default(), blob.size());
            let kind = Kind::of(&bytes, None);
            let content = match size > bytes.len() as u64 {
                true => Content::Stored(Arc::new(InDataset(self.view.clone(), blob)), size),
                false => Content::Bytes(bytes),
            };
            Blob { position, kind, content }
        };
        let row_of = |row: RowBlobs| {
            row.into_iter().map(|column| column.into_iter().map(&mut blob_of).collect()).collect()
        };
        Ok(found.into_iter().map(row_of).collect())
    }
}

struct InDataset(Arc<View>, StoredBlob);

impl std::fmt::Debug for InDataset {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "a BLOB of {}", self.0.name)
    }
}

impl sample::StoredBlob for InDataset {
    fn chunks(self: Arc<Self>) -> BoxStream<'static, Result<Bytes, TaskError>> {
        self.0.clone().stream(self.1.clone()).err_into().boxed()
    }
}
