//! Which of the input's columns are fetched, and which columns a download adds.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::{BlobValue, Layout, SideColumn, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{
    Backlog, Body, ColumnReader, ColumnTransform, Element, Failure, Values, parse_column,
};
use blobflow_runtime::TaskError;

use super::DownloadError;
use crate::export::naming::{Blob, Media, SampleMaker, SampleSettings, expect_text};
use crate::export::sample::Content;
use crate::export::{ExportError, Sample, index};
use crate::sink::Detail;

#[derive(Default)]
pub(super) struct Settings {
    /// Pairs of a URL column and its BLOB column.
    pub columns: Vec<(String, String)>,
    /// Pairs of a BLOB column and its column of expected hashes.
    pub hashes: Vec<(String, String)>,
    pub transforms: Vec<(String, ColumnTransform)>,
    pub details: Vec<Detail>,
    pub samples: SampleSettings,
}

/// One BLOB column. The numbers are indexes in the working schema.
struct Fetched {
    field: Field,
    urls: usize,
    reader: ColumnReader,
    hashes: Option<usize>,
    sides: Vec<SideColumn>,
    transform: Option<ColumnTransform>,
}

pub(super) struct Plan {
    /// The input's columns, and then the key.
    pub working: SchemaRef,
    /// All that shapes the samples and the index, as text.
    pub description: String,
    pub wants_sha256: bool,
    fetched: Vec<Fetched>,
    maker: SampleMaker,
}

impl Plan {
    pub(super) fn new(input: &Schema, settings: &Settings) -> Result<Self, DownloadError> {
        let mut named = settings
            .hashes
            .iter()
            .map(|it| &it.0)
            .chain(settings.transforms.iter().map(|it| &it.0));
        let is_fetched = |name| settings.columns.iter().any(|it| column::is_same(&it.1, name));
        if let Some(name) = named.find(|name| !is_fetched(name)) {
            return Err(ColumnError::new(name, "no URL column is fetched into it").into());
        }
        let fetched = settings.columns.iter().map(|it| Fetched::new(input, it, settings));
        let fetched: Vec<_> = fetched.collect::<Result<_, _>>()?;

        let mut names: Vec<_> = input.fields().iter().map(|it| it.name().clone()).collect();
        let added = fetched.iter().flat_map(|it| it.added_fields().chain([it.field.clone()]));
        for name in
            added.map(|it| it.name().clone()).chain([index::KEY, index::SHARD].map(String::from))
        {
            if names.iter().any(|other| column::is_same(other, &name)) {
                let problem = "the download adds a column of this name; fetch into another name, \
                               or leave this one out with `Files::select`";
                return Err(ColumnError::new(&name, problem).into());
            }
            names.push(name);
        }
        let text_column = |name: &String| {
            let (at, field) = column::find(input, name.trim())?;
            expect_text(field).map(|()| at)
        };
        let samples = &settings.samples;
        let key = samples.key.as_ref().map(text_column).transpose()?;
        let caption = samples.caption.as_ref().map(text_column).transpose()?;
        let media =
            |it: &Fetched| Media::new(&it.field, it.urls, Some((it.urls, it.reader.clone())));
        let maker = SampleMaker::new(fetched.iter().map(media).collect(), caption, samples)?;

        let name = |at: Option<usize>| at.map_or("none", |at| input.field(at).name());
        let sources = fetched.iter().map(|it| {
            let recipe = it.transform.as_ref().map(|it| format!(" through {}", it.recipe()));
            format!("{}:{}{}", name(Some(it.urls)), it.field.name(), recipe.unwrap_or_default())
        });
        let description = format!(
            "fetching {}, key {}, caption {}, extension {}, columns {}",
            sources.collect::<Vec<_>>().join(" and "),
            name(key),
            name(caption),
            samples.checked_extension()?.as_deref().unwrap_or("none"),
            names.join(" "),
        );
        let fields = input.fields().iter().map(column::nullable).chain([index::key_field().into()]);
        let working = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let wants_sha256 = settings.details.contains(&Detail::Sha256);
        Ok(Self { working, description, wants_sha256, fetched, maker })
    }

    /// The names of the columns that say why a row's elements failed.
    pub(super) fn error_columns(&self) -> impl Iterator<Item = String> {
        self.fetched.iter().map(|it| SideColumn::Error.field(it.field.name()).name().clone())
    }

    /// What to fetch, by row and then by BLOB column.
    pub(super) fn elements(
        &self,
        rows: &RecordBatch,
    ) -> Result<Vec<Vec<BlobValue<Element>>>, ColumnError> {
        let mut all: Vec<_> = (0..rows.num_rows()).map(|_| Vec::new()).collect();
        for column in &self.fetched {
            all.iter_mut().zip(column.elements(rows)?).for_each(|(row, value)| row.push(value));
        }
        Ok(all)
    }

    /// Makes a sample of each row, from its bodies by BLOB column. It blocks.
    pub(super) fn samples(
        &self,
        rows: &RecordBatch,
        mut bodies: Vec<Vec<BlobValue<Body>>>,
        backlog: &Arc<Backlog>,
    ) -> Result<Vec<Sample>, TaskError> {
        let mut record: Vec<_> = index::columns_of(rows).collect();
        let keys = record.pop().ok_or_else(|| column::lacking(&self.working, index::KEY))?.1;
        let keys = keys.as_string::<i32>().iter().map(|it| it.unwrap_or_default().into()).collect();
        for (nth, column) in self.fetched.iter().enumerate() {
            let values: Vec<_> = bodies.iter().map(|row| &row[nth]).collect();
            record.extend(column.added_fields().zip(column.added_values(&values)?));
        }
        let (mut blobs, mut failures) = (Vec::new(), Vec::new());
        for row in &mut bodies {
            let reasons = row.iter().flat_map(failures_in).map(|failure| failure.reason);
            failures.push(reasons.collect());
            let columns = row
                .drain(..)
                .zip(&self.maker.media)
                .map(|(value, media)| blobs_in(value, media, backlog));
            blobs.push(columns.collect::<Result<_, _>>()?);
        }
        let mut samples = self.maker.samples(rows, record, keys, blobs)?;
        samples.iter_mut().zip(failures).for_each(|(sample, reasons)| sample.failures = reasons);
        Ok(samples)
    }
}

impl Fetched {
    fn new(
        input: &Schema,
        (source, target): &(String, String),
        settings: &Settings,
    ) -> Result<Self, ColumnError> {
        let (urls, from) = column::find(input, source)?;
        let field = Field::new(target, arrays::with_elements(from, DataType::LargeBinary), true);
        let reader = ColumnReader::new(from, &field, false).map_err(ColumnError::at(source))?;
        let hashes = settings.hashes.iter().find(|it| column::is_same(&it.0, target));
        let hashes = hashes.map(|it| column::find(input, &it.1)).transpose()?.map(|it| it.0);
        let transform = settings.transforms.iter().find(|it| column::is_same(&it.0, target));
        let transform = transform.map(|it| it.1.clone());
        transform.as_ref().map(|it| it.inputs(input)).transpose()?;

        let is_scalar = reader.layout() == Layout::Scalar;
        if hashes.is_some() && !is_scalar {
            return Err(ColumnError::new(target, "one hash cannot verify a collection"));
        }
        let mut sides = vec![SideColumn::Error, SideColumn::Size];
        for (detail, side) in
            [(Detail::ContentType, SideColumn::ContentType), (Detail::Sha256, SideColumn::Sha256)]
        {
            sides.extend((is_scalar && settings.details.contains(&detail)).then_some(side));
        }
        Ok(Self { field, urls, reader, hashes, sides, transform })
    }

    fn elements(&self, rows: &RecordBatch) -> Result<Vec<BlobValue<Element>>, ColumnError> {
        let misfit = |at: usize| ColumnError::at(rows.schema_ref().field(at).name());
        let mut values = self.reader.read(rows.column(self.urls)).map_err(misfit(self.urls))?;
        if let Some(at) = self.hashes {
            let hashes = cast_strictly(rows.column(at), &DataType::Utf8).map_err(misfit(at))?;
            for (value, hash) in values.iter_mut().zip(hashes.as_string::<i32>()) {
                value.elements_mut().for_each(|element| element.expect_digest(hash));
            }
        }
        if let Some(transform) = &self.transform {
            let call = transform.calls(rows)?;
            for (row, value) in values.iter_mut().enumerate() {
                value.positions_mut().for_each(|(at, element)| element.transform(call(row, at)));
            }
        }
        Ok(values)
    }

    /// The columns beside this one: its side columns, and then its transform's.
    fn added_fields(&self) -> impl Iterator<Item = Field> {
        let sides = self.sides.iter().map(|side| side.field(self.field.name()));
        sides.chain(self.transform.iter().flat_map(|it| it.fields(&self.field)))
    }

    fn added_values(&self, values: &[&BlobValue<Body>]) -> Result<Vec<ArrayRef>, TaskError> {
        let mut columns = Vec::new();
        for side in &self.sides {
            let texts: StringArray = values.iter().map(|value| side_text(*side, value)).collect();
            let field = side.field(self.field.name());
            columns.push(cast_strictly(&(Arc::new(texts) as _), field.data_type())?);
        }
        if let Some(transform) = &self.transform {
            let said = |value: &&BlobValue<Body>| {
                BlobValue::as_ref(value).filter_map(|_, body| body.values())
            };
            let said: Vec<BlobValue<Values>> = values.iter().map(said).collect();
            for (nth, field) in transform.fields(&self.field).iter().enumerate() {
                columns.push(parse_column(&transform.texts(nth, said.iter()), field)?);
            }
        }
        Ok(columns)
    }
}

fn failures_in(value: &BlobValue<Body>) -> impl Iterator<Item = &Failure> {
    value.elements().filter_map(|body| if let Body::Null(it) = body { Some(it) } else { None })
}

fn side_text(side: SideColumn, value: &BlobValue<Body>) -> Option<String> {
    let mut staged =
        value.elements().filter_map(|it| if let Body::Staged(it) = it { Some(it) } else { None });
    match side {
        SideColumn::Error => Failure::describe(&failures_in(value).cloned().collect::<Vec<_>>()),
        SideColumn::Size => staged.map(|it| it.len()).reduce(|a, b| a + b).map(|it| it.to_string()),
        SideColumn::ContentType => staged.next()?.content_type().map(str::to_owned),
        SideColumn::Sha256 => staged.next()?.sha256().map(hex::encode),
    }
}

fn blobs_in(
    value: BlobValue<Body>,
    media: &Media,
    backlog: &Arc<Backlog>,
) -> Result<Vec<Blob>, ExportError> {
    let mut contents = Vec::new();
    value.filter_map(|position, body| {
        let Body::Staged(staged) = body else { return None };
        contents.push((position, Content::staged(staged, backlog)));
        Some(())
    });
    let blob = |(position, content): (usize, Content)| {
        let kind = if media.has_fixed_extension() { None } else { content.kind()? };
        Ok(Blob { position, kind, content })
    };
    contents.into_iter().map(blob).collect()
}
