//! Makes samples of rows and their BLOBs, and chooses the name of each file.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_cast::display::array_value_to_string;
use arrow_schema::Field;
use blobflow_blob::{Layout, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::secrets::column_without_secrets;
use blobflow_fetch::{ColumnReader, Element, Location};
use blobflow_runtime::TaskError;

use crate::error::ExportError;
use crate::index;
use crate::sample::key::escape;
use crate::sample::kind::{Kind, harmless_extension};
use crate::sample::{Content, Sample};
use crate::setting::EXTENSION;

/// The limit in bytes on a MAP's key as part of a file name.
const LONGEST_LABEL: usize = 48;

/// The settings that exports and downloads share.
#[derive(Clone, Debug, Default)]
pub struct SampleSettings {
    pub key: Option<String>,
    pub caption: Option<String>,
    pub extension: Option<String>,
    /// Pairs of a BLOB column and its extension, where `extension` is not set.
    pub column_extensions: Vec<(String, String)>,
    pub needs_every_blob: bool,
}

impl SampleSettings {
    /// The fixed extension without its dot, if there is one.
    pub fn checked_extension(&self) -> Result<Option<String>, ExportError> {
        self.extension.as_deref().map(checked_extension).transpose()
    }

    fn extension_for(&self, blob: &str) -> Result<Option<String>, ExportError> {
        let own = self.column_extensions.iter().find(|it| column::is_same(&it.0, blob));
        let text = self.extension.as_ref().or(own.map(|it| &it.1));
        text.map(|text| checked_extension(text)).transpose()
    }
}

fn checked_extension(text: &str) -> Result<String, ExportError> {
    let text = text.trim_start_matches('.');
    if !(1..=8).contains(&text.len()) || !text.bytes().all(|it| it.is_ascii_alphanumeric()) {
        let reason = format!("{text:?} is no extension; use up to 8 letters and digits");
        return Err(ExportError::Refused(reason));
    }
    Ok(text.to_owned())
}

/// Refuses a column that cannot give a key or a caption.
pub fn expect_text(field: &Field) -> Result<(), ColumnError> {
    match field.data_type().is_nested() {
        true => Err(ColumnError::new(field.name(), "it holds no text or number")),
        false => Ok(()),
    }
}

/// A BLOB column. The numbers are indexes of columns in the rows that samples are made from.
pub struct Media {
    pub field: Field,
    /// The column that gives a MAP's keys.
    pub at: usize,
    urls: Option<(usize, ColumnReader)>,
    /// The column with the name that a scalar's file had before.
    paths: Option<usize>,
    /// The column's name, as part of an extension.
    label: String,
    fixed_extension: Option<String>,
    first_extension: OnceLock<String>,
}

impl Media {
    /// Whether a setting gives every file's extension, so that its bytes need not be looked at.
    pub fn has_fixed_extension(&self) -> bool {
        self.fixed_extension.is_some()
    }

    pub fn new(field: &Field, at: usize, urls: Option<(usize, ColumnReader)>) -> Self {
        let label = extension_part(field.name());
        let (fixed_extension, first_extension) = Default::default();
        Self {
            field: field.clone(),
            at,
            urls,
            paths: None,
            label,
            fixed_extension,
            first_extension,
        }
    }

    pub fn with_paths(self, paths: Option<usize>) -> Self {
        Self { paths, ..self }
    }

    pub(crate) fn is_scalar(&self) -> bool {
        arrays::shape(&self.field).0 == Layout::Scalar
    }

    /// The column's name, followed by the element's position or key in a collection.
    fn label(&self, rows: &RecordBatch, row: usize, position: usize) -> String {
        let keys = rows.column(self.at).as_map_opt().map(|map| map.value(row).column(0).clone());
        let key = keys.and_then(|keys| array_value_to_string(&keys, position).ok());
        let name = &self.label;
        match key.map(|key| extension_part(&key)) {
            None if self.is_scalar() => name.clone(),
            None => format!("{name}.{position}"),
            Some(key) if (1..=LONGEST_LABEL).contains(&key.len()) => format!("{name}.{key}"),
            Some(_) => format!("{name}.~{position}"),
        }
    }

    /// The extensions in a row's URLs, by position.
    fn url_extensions(&self, rows: &RecordBatch, row: usize) -> Vec<Option<String>> {
        let paths = self.paths.and_then(|at| rows.column(at).as_string_opt::<i32>());
        if let Some(extension) = paths.and_then(|paths| harmless_extension(paths.value(row))) {
            return vec![Some(extension)];
        }
        let mut extensions = Vec::new();
        let read = |(at, reader): &(usize, ColumnReader)| {
            reader.read(&rows.column(*at).slice(row, 1)).ok()?.pop()
        };
        if let Some(urls) = self.urls.as_ref().and_then(read) {
            urls.filter_map(|position, url| {
                extensions.resize(position, None);
                extensions.push(url_extension(url));
                Some(())
            });
        }
        extensions
    }
}

/// One element of a BLOB column's value.
pub struct Blob {
    /// Its position in an ARRAY or MAP, or 0.
    pub position: usize,
    pub kind: Kind,
    pub content: Content,
}

/// Turns rows into samples.
pub struct SampleMaker {
    pub media: Vec<Media>,
    caption: Option<usize>,
    needs_every_blob: bool,
    has_warned: AtomicBool,
}

impl SampleMaker {
    pub fn new(
        mut media: Vec<Media>,
        caption: Option<usize>,
        settings: &SampleSettings,
    ) -> Result<Self, ExportError> {
        for media in &mut media {
            media.fixed_extension = settings.extension_for(media.field.name())?;
        }
        let needs_every_blob = settings.needs_every_blob;
        Ok(Self { media, caption, needs_every_blob, has_warned: false.into() })
    }

    /// Returns one sample for each of `rows`. That of a skipped row has no files.
    ///
    /// `record` has the columns for `KEY.json` and the index. `blobs` is by row, and then by column.
    /// Samples are made to be passed on, so no text keeps a URL's password or signature.
    pub fn samples(
        &self,
        rows: &RecordBatch,
        mut record: Vec<(Field, ArrayRef)>,
        keys: Vec<String>,
        blobs: Vec<Vec<Vec<Blob>>>,
    ) -> Result<Vec<Sample>, TaskError> {
        for (_, values) in &mut record {
            *values = column_without_secrets(values)?;
        }
        let captions =
            self.caption.map(|at| column_without_secrets(rows.column(at))).transpose()?;
        let lines = index::json_lines(&record)?;
        let mut lines = lines.split(|byte| *byte == b'\n').map(|it| lines.slice_ref(it));
        let mut names: Vec<_> =
            self.media.iter().map(|_| ListBuilder::new(StringBuilder::new())).collect();
        let mut samples = Vec::with_capacity(keys.len());
        for (row, (key, mut blobs)) in keys.into_iter().zip(blobs).enumerate() {
            let (mut sample, line) = (Sample::with_escaped_key(key), lines.next());
            if self.needs_every_blob && blobs.iter().any(Vec::is_empty) {
                blobs.iter_mut().for_each(Vec::clear);
            }
            for ((media, blobs), names) in self.media.iter().zip(blobs).zip(&mut names) {
                let (from_urls, has_files) = (OnceLock::new(), !blobs.is_empty());
                for Blob { position, kind, content } in blobs {
                    let from_url = || {
                        let all = from_urls.get_or_init(|| media.url_extensions(rows, row));
                        all.get(position)?.as_deref()
                    };
                    let suffix =
                        media.fixed_extension.as_deref().or_else(|| kind.extension(from_url));
                    let label = || media.label(rows, row, position);
                    let extension = self.extension_of(media, suffix.unwrap_or("bin"), label);
                    names.values().append_value(format!("{}.{extension}", sample.key));
                    sample.members.push((extension, content));
                }
                names.append(has_files);
            }
            if !sample.members.is_empty() {
                if let Some(captions) = &captions {
                    sample = sample.with("txt", array_value_to_string(captions, row)?);
                }
                if let Some(line) = line.filter(|line| !line.is_empty()) {
                    sample = sample.with("json", line);
                }
            }
            samples.push(sample);
        }

        let keys = StringArray::from_iter_values(samples.iter().map(|it| &it.key));
        let mut columns = record;
        let caption = self.caption.map(|at| rows.schema_ref().field(at).name().clone());
        let mark = caption.map(|name| (index::CAPTION_FROM.to_owned(), name));
        columns
            .push((index::key_field().with_metadata(mark.into_iter().collect()), Arc::new(keys)));
        for (media, mut names) in self.media.iter().zip(names) {
            let urls = media.urls.as_ref().map(|it| rows.schema_ref().field(it.0).name().as_str());
            columns.push(index::file_names(&media.field, urls, names.finish()));
        }
        let listed = Arc::new(index::batch_of(columns)?);
        samples.iter_mut().enumerate().for_each(|(row, it)| it.row = Some((listed.clone(), row)));
        Ok(samples)
    }

    /// All of a file's name after its key. The label is left out where it is not needed.
    fn extension_of(&self, media: &Media, suffix: &str, label: impl Fn() -> String) -> String {
        let first = media.first_extension.get_or_init(|| suffix.to_owned());
        if first != suffix
            && !self.needs_every_blob
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "`{}` gives files with mixed extensions, such as {first} and {suffix}, and loaders \
                 that expect one field name lose the others; for images pass --images, or else \
                 set {EXTENSION}",
                media.field.name()
            );
        }
        let is_taken = suffix.eq_ignore_ascii_case("json")
            || (suffix.eq_ignore_ascii_case("txt") && self.caption.is_some());
        if self.media.len() == 1 && media.is_scalar() && !is_taken {
            return suffix.to_owned();
        }
        match label() {
            // Loaders unpack `NAME.pkl.gz` and then decode it as `pkl`, and a MAP's key can be `pkl`.
            label if suffix == "gz" && label.contains('.') => format!("{label}.gzip"),
            label => format!("{label}.{suffix}"),
        }
    }
}

/// Capitals are escaped too, since readers ignore an extension's letter case.
fn extension_part(text: &str) -> String {
    escape(text, |letter| letter.is_alphanumeric() && letter.to_lowercase().eq([letter]))
}

fn url_extension(element: Element) -> Option<String> {
    let Location::Url(url) = element.location else { return None };
    harmless_extension(url::Url::parse(&url).ok()?.path())
}
