//! Which of the input's columns are fetched, and which columns a download adds.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{Schema, SchemaRef};
use blobflow_blob::BlobValue;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{
    Backlog, Body, ColumnReader, Detail, Facts, FetchPlan, FetchSettings, FetchedColumn,
    FetchedColumns, QueueSettings, Record, attachment,
};
use blobflow_lists::setting::SELECT;
use blobflow_runtime::TaskError;
use blobflow_shards::sample::Content;
use blobflow_shards::sample::kind::Kind;
use blobflow_shards::sample::naming::{Blob, Media, SampleMaker, SampleSettings, expect_text};
use blobflow_shards::{ExportError, Sample, index};

use super::record::Options;
use crate::jobs::error::Error;

pub(super) struct DownloadPlan {
    /// The input's columns, and then the key.
    pub working: SchemaRef,
    /// All that shapes the samples and the index, as text.
    pub description: String,
    pub fetched: FetchedColumns,
    /// Whether keys come from a column, so that several rows may have the same one.
    pub keys_may_repeat: bool,
    /// What the folder remembered at the start.
    pub record: Record,
    /// What it is to remember of the samples.
    pub sample_options: Options,
    maker: SampleMaker,
}

impl DownloadPlan {
    pub(super) fn new(
        input: &Schema,
        mut fetch: FetchSettings,
        samples: &SampleSettings,
        record: Record,
        sample_options: Options,
    ) -> Result<Self, Error> {
        // The index's columns come in this order, however the details were given.
        let given = std::mem::take(&mut fetch.details);
        let details = [Detail::ContentType, Detail::Sha256, Detail::FinalUrl]
            .into_iter()
            .filter(|it| given.contains(it));
        fetch.details = [Detail::Size].into_iter().chain(details).collect();
        let mut fetched = FetchedColumns::new(&fetch, &record)?;
        for column in &mut fetched.columns {
            // The sink's own check covers a folder from before it had a record.
            if !record.options.is_empty() {
                column.check_source(&record)?;
                column.check_recipe(&record, false)?;
            }
            column.fit(input, None)?;
        }

        let mut names: Vec<_> = input.fields().iter().map(|it| it.name().clone()).collect();
        let added =
            fetched.columns.iter().flat_map(|it| it.beside().into_iter().chain([it.field.clone()]));
        for name in
            added.map(|it| it.name().clone()).chain([index::KEY, index::SHARD].map(String::from))
        {
            if names.iter().any(|other| column::is_same(other, &name)) {
                let problem = format!(
                    "the download adds a column of this name; fetch into another name, \
                               or leave this one out with {SELECT}"
                );
                return Err(ColumnError::new(&name, problem).into());
            }
            names.push(name);
        }
        let text_column = |name: &String| {
            let (at, field) = column::find(input, name.trim())?;
            expect_text(field).map(|()| at)
        };
        let key = samples.key.as_ref().map(text_column).transpose()?;
        let caption = samples.caption.as_ref().map(text_column).transpose()?;
        let media = |it: &FetchedColumn| {
            let (at, urls) = column::find(input, &it.source)?;
            let reader = ColumnReader::new(urls, &it.field, false).ok();
            let reader = reader.filter(|_| !attachment::is_column(urls.name()));
            let has_attachments = attachment::columns_in(input).next().is_some();
            let paths = column::position(input, "path").filter(|_| has_attachments);
            Ok(Media::new(&it.field, at, reader.map(|reader| (at, reader))).with_paths(paths))
        };
        let media = fetched.columns.iter().map(media).collect::<Result<_, ColumnError>>()?;
        let maker = SampleMaker::new(media, caption, samples)?;

        let name = |at: Option<usize>| at.map_or("none", |at| input.field(at).name());
        let sources = fetched.columns.iter().map(|it| {
            let recipe = it.transform.as_ref().map(|it| format!(" through {}", it.recipe()));
            format!("{}:{}{}", it.source, it.name(), recipe.unwrap_or_default())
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
        let keys_may_repeat = key.is_some();
        Ok(Self { working, description, fetched, keys_may_repeat, record, sample_options, maker })
    }

    /// The columns of `rows` that are fetched.
    pub(super) fn url_columns<'a>(
        &'a self,
        rows: &'a RecordBatch,
    ) -> impl Iterator<Item = &'a ArrayRef> {
        let place = |it: &FetchedColumn| column::position(rows.schema_ref(), &it.source);
        self.fetched.columns.iter().filter_map(place).map(|at| rows.column(at))
    }
}

impl FetchPlan for DownloadPlan {
    type Out = Sample;
    const IS_JUDGED: bool = true;

    fn columns(&self) -> (&SchemaRef, &FetchedColumns) {
        (&self.working, &self.fetched)
    }

    fn queue(&self, tasks: usize) -> QueueSettings {
        let fetcher = &self.fetched.fetcher;
        let rows = (fetcher.look_ahead() / tasks).max(fetcher.concurrency());
        let backlog = Some(Backlog::new(fetcher.memory() / 8 / tasks as u64));
        QueueSettings { backlog, ..self.fetched.queue_with_room_for(rows) }
    }

    /// Of the rows with one key, the first in the input is to get the sample.
    fn keys<'a>(&self, rows: &'a RecordBatch) -> Option<&'a StringArray> {
        rows.columns().last().filter(|_| self.keys_may_repeat)?.as_string_opt()
    }

    fn join(
        &self,
        rows: &RecordBatch,
        mut bodies: Vec<Vec<BlobValue<Body>>>,
        backlog: Option<&Arc<Backlog>>,
    ) -> Result<Vec<Sample>, TaskError> {
        let mut record: Vec<_> = index::columns_of(rows).collect();
        record.retain(|(field, _)| !attachment::is_column(field.name()));
        let keys = record.pop().ok_or_else(|| column::lacking(&self.working, index::KEY))?.1;
        let keys = keys.as_string::<i32>().iter().map(|it| it.unwrap_or_default().into()).collect();
        let mut failures = vec![Vec::new(); bodies.len()];
        for (nth, column) in self.fetched.columns.iter().enumerate() {
            let facts: Vec<_> = bodies.iter().map(|row| Facts::of(&row[nth])).collect();
            record.extend(column.describe(&facts)?);
            for (reasons, facts) in failures.iter_mut().zip(facts) {
                reasons.extend(facts.failures.iter().map(|failure| failure.reason));
            }
        }
        let mut blobs = Vec::new();
        for row in &mut bodies {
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

fn blobs_in(
    value: BlobValue<Body>,
    media: &Media,
    backlog: Option<&Arc<Backlog>>,
) -> Result<Vec<Blob>, ExportError> {
    let mut contents = Vec::new();
    value.filter_map(|position, body| {
        let Body::Staged(staged) = body else { return None };
        contents.push((position, Content::staged(staged, backlog)));
        Some(())
    });
    let blob = |(position, content): (usize, Content)| {
        let kind = if media.has_fixed_extension() { Kind::default() } else { content.kind()? };
        Ok(Blob { position, kind, content })
    };
    contents.into_iter().map(blob).collect()
}
