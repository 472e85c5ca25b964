//! Turns a table's rows into samples.

use std::collections::{HashMap, HashSet};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_cast::display::array_value_to_string;
use arrow_json::WriterBuilder;
use arrow_json::writer::LineDelimited;
use arrow_schema::{DataType, Field};
use blobflow_blob::{BlobValue, Descriptor, SOURCE_OPTION, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{ColumnReader, Element, Location};
use blobflow_runtime::TaskError;
use blobflow_table::{ResolveError, Resolver, Scan, descriptors};
use bytes::Bytes;
use futures::TryStreamExt;
use paimon::DataSplit;

use super::sample::{Content, escape};
use super::{Export, ExportError, Sample};

/// One batch of samples holds about this many bytes. A larger BLOB is streamed.
const STEP_BYTES: u64 = 8 << 20;
/// Enough of a BLOB's start to tell its type.
const HEAD_BYTES: u64 = 8192;
/// Limits in bytes on a key and on a MAP key, so that both fit in one file name.
const LONGEST_KEY: usize = 150;
const LONGEST_LABEL: usize = 48;

/// The extensions that a URL may give a file. Loaders choose a decoder by extension, and some of
/// those, such as the one for `pkl`, run what they read.
const HARMLESS: &str = "jpg jpeg jpe jfif png gif webp avif heic heif jxl jp2 bmp tif tiff ico svg \
    ppm pgm pbm exr hdr dng dcm mp4 m4v mov mkv webm avi mpg mpeg ts flv wmv ogv mp3 m4a aac wav flac \
    ogg oga opus aiff wma mid pdf epub txt md csv tsv json jsonl xml html htm srt vtt obj stl ply gltf glb";

/// An exported BLOB column. The numbers are column indexes in the scan.
struct Media {
    at: usize,
    /// The column's name, as part of an extension.
    name: String,
    urls: Option<(usize, ColumnReader)>,
}

/// Which of the table's columns give a sample's key, files and caption.
pub(super) struct Shape {
    pub scan: Scan,
    /// The settings as text, so that a resume with other settings can be refused.
    pub settings: String,
    resolver: Resolver,
    media: Vec<Media>,
    plain: Vec<usize>,
    key: Option<usize>,
    caption: Option<usize>,
    extension: Option<String>,
}

/// One BLOB of a row.
struct Found {
    blob: Descriptor,
    /// The column's name, with the element's index or key in a collection.
    label: String,
    is_only: bool,
    url_extension: Option<String>,
}

impl Shape {
    pub(super) async fn new(export: &Export) -> Result<Self, ExportError> {
        let whole = Scan::open(&export.table).await?;
        let (schema, blobs) = (whole.schema().clone(), whole.blob_columns());
        let find = |name: &String| {
            let problem = || format!("the table lacks it, and has {}", column::names(&schema));
            column::position(&schema, name.trim()).ok_or_else(|| ColumnError::new(name, problem()))
        };
        let chosen: Vec<_> = match &export.columns {
            Some(names) => names.iter().map(find).collect::<Result<_, _>>()?,
            None => (0..schema.fields().len()).collect(),
        };
        let mut read = Vec::new();
        let mut place = |column: usize| {
            read.iter().position(|it| *it == column).unwrap_or_else(|| {
                read.push(column);
                read.len() - 1
            })
        };
        let mut plain: Vec<_> =
            chosen.iter().filter(|it| !blobs.contains(it)).map(|it| place(*it)).collect();
        plain.sort_unstable();
        plain.dedup();
        let is_all = !blobs.iter().any(|it| chosen.contains(it));
        let (mut media, options) = (Vec::new(), whole.definition().options());
        for &blob in blobs.iter().filter(|it| is_all || chosen.contains(it)) {
            let field = schema.field(blob);
            let source = options.get(&format!("{SOURCE_OPTION}{}", field.name()));
            let urls =
                source.and_then(|name| schema.column_with_name(name)).and_then(|(at, from)| {
                    Some((place(at), ColumnReader::new(from, field, false).ok()?))
                });
            media.push(Media { at: place(blob), name: extension_part(field.name()), urls });
        }
        if media.is_empty() {
            return Err(ExportError::Refused("the table has no BLOB column to export".into()));
        }
        let mut text_column = |name: &String| match find(name)? {
            at if blobs.contains(&at) || schema.field(at).data_type().is_nested() => {
                Err(ColumnError::new(name, "it holds no text or number"))
            }
            at => Ok(place(at)),
        };
        let key = export.key.as_ref().map(&mut text_column).transpose()?;
        let caption = export.caption.as_ref().map(&mut text_column).transpose()?;
        let extension = export.extension.as_deref().map(|it| it.trim_start_matches('.').to_owned());
        if let Some(odd) = extension.as_ref().filter(|it| !is_extension(it)) {
            let reason = format!("{odd:?} is no extension; use up to 8 letters and digits");
            return Err(ExportError::Refused(reason));
        }
        let scan = whole.project(read.iter().map(|at| schema.field(*at).name()))?;
        let Export { table, columns, key: key_name, caption: caption_name, .. } = export;
        let settings =
            serde_json::json!([table.name(), columns, key_name, caption_name, extension]);
        let (settings, resolver) = (settings.to_string(), Resolver::open(table).await?);
        Ok(Self { scan, settings, resolver, media, plain, key, caption, extension })
    }

    /// Refuses an empty, overlong or repeated key, before anything is written.
    pub(super) async fn check_keys(&self, parts: &[DataSplit]) -> Result<(), TaskError> {
        let Some(at) = self.key else { return Ok(()) };
        let (name, mut seen) = (self.scan.schema().field(at).name(), HashSet::new());
        for part in parts {
            let mut chunks = self.scan.read(part)?;
            while let Some((rows, _)) = chunks.try_next().await? {
                for row in (0..rows.num_rows()).filter(|row| self.has_blob(&rows, *row)) {
                    let text = array_value_to_string(rows.column(at), row)?;
                    let problem = match Sample::new(&text).key {
                        key if key.is_empty() => "a value is NULL or empty".to_owned(),
                        key if key.len() > LONGEST_KEY => {
                            format!("`{key:.40}...` is over {LONGEST_KEY} bytes as a key")
                        }
                        key if seen.insert(xxhash_rust::xxh3::xxh3_128(key.as_bytes())) => continue,
                        _ => format!("it holds {text:?} twice"),
                    };
                    let problem =
                        format!("{problem}; choose another key, or none to number the rows");
                    return Err(ColumnError::new(name, problem).into());
                }
            }
        }
        Ok(())
    }

    fn has_blob(&self, rows: &RecordBatch, row: usize) -> bool {
        let mut values = self.media.iter().map(|it| arrays::positions(rows.column(it.at), row));
        values.any(|value| value.is_ok_and(|it| it.elements().next().is_some()))
    }

    /// The samples of as many leading rows as fit in a step, and how many rows those are.
    pub(super) async fn samples(
        &self,
        rows: &RecordBatch,
        first_number: u64,
    ) -> Result<(Vec<Sample>, usize), TaskError> {
        let (mut found, mut size) = (Vec::new(), 0);
        while found.len() < rows.num_rows() && size < STEP_BYTES {
            let blobs = self.blobs_of(rows, found.len())?;
            size += blobs.iter().map(|it| it.blob.length().unwrap_or(STEP_BYTES)).sum::<u64>();
            found.push(blobs);
        }
        let (count, rows) = (found.len(), rows.slice(0, found.len()));
        // A BLOB that does not fit in memory is streamed later, so only its start is read here.
        let mut room = 2 * STEP_BYTES;
        let mut to_read = |blob: &Descriptor| match blob.length() {
            Some(length) if length > HEAD_BYTES && length > room.min(STEP_BYTES) => {
                Descriptor::new(blob.uri(), blob.offset(), Some(HEAD_BYTES))
            }
            length => {
                room = room.saturating_sub(length.unwrap_or(0));
                blob.clone()
            }
        };
        let reads: Vec<_> = found.iter().flatten().map(|it| to_read(&it.blob)).collect();
        let mut bodies = self.resolver.read_all(&reads).await?.into_iter();

        let text = |at: Option<usize>, row| {
            at.map(|at| array_value_to_string(rows.column(at), row)).transpose()
        };
        let (lines, mut samples) = (self.records(&rows)?, Vec::new());
        let mut records = lines.split(|byte| *byte == b'\n').map(|it| lines.slice_ref(it));
        for (row, blobs) in found.into_iter().enumerate() {
            let record = records.next().filter(|record| !record.is_empty());
            if blobs.is_empty() {
                continue;
            }
            let number = || format!("{:09}", first_number + row as u64);
            let mut sample = Sample::new(&text(self.key, row)?.unwrap_or_else(number));
            for (found, bytes) in blobs.into_iter().zip(&mut bodies) {
                let bytes =
                    bytes.ok_or_else(|| ResolveError::Missing(found.blob.uri().to_owned()))?;
                let extension = self.extension_of(&found, &bytes);
                let content = match found.blob.length().filter(|it| *it > bytes.len() as u64) {
                    Some(length) => {
                        Content::Stored((self.resolver.clone(), found.blob).into(), length)
                    }
                    None => Content::Bytes(bytes),
                };
                sample.members.push((extension, content));
            }
            sample =
                text(self.caption, row)?.into_iter().fold(sample, |it, text| it.with("txt", text));
            samples.push(record.into_iter().fold(sample, |it, record| it.with("json", record)));
        }
        Ok((samples, count))
    }

    /// The plain columns as JSON Lines.
    fn records(&self, rows: &RecordBatch) -> Result<Bytes, TaskError> {
        if self.plain.is_empty() {
            return Ok(Bytes::new());
        }
        let mut columns = Vec::new();
        for &at in &self.plain {
            let field = rows.schema_ref().field(at);
            // JSON has only text keys.
            let kind = match arrays::shape(field) {
                (_, Some(_), value) => {
                    let key = Field::new("key", DataType::Utf8, false);
                    Field::new_map("", "entries", key, value.clone(), false, true)
                        .data_type()
                        .clone()
                }
                _ => field.data_type().clone(),
            };
            let values = cast_strictly(rows.column(at), &kind);
            columns.push((field.name(), values.map_err(ColumnError::at(field.name()))?));
        }
        let builder = WriterBuilder::new().with_explicit_nulls(true);
        let mut writer = builder.build::<_, LineDelimited>(Vec::new());
        writer.write(&RecordBatch::try_from_iter(columns)?)?;
        writer.finish()?;
        Ok(writer.into_inner().into())
    }

    fn blobs_of(&self, rows: &RecordBatch, row: usize) -> Result<Vec<Found>, TaskError> {
        let mut all = Vec::new();
        for Media { at, name, urls } in &self.media {
            let mut extensions = HashMap::new();
            if let Some((at, reader)) = urls {
                for urls in reader.read(&rows.column(*at).slice(row, 1))? {
                    urls.filter_map(|nth, url| extensions.insert(nth, url_extension(url)));
                }
            }
            let (column, blobs) = (rows.column(*at), descriptors(rows.column(*at), row)?);
            let keys = column.as_map_opt().map(|map| map.value(row).column(0).clone());
            let is_scalar = matches!(blobs, BlobValue::Scalar(_));
            blobs.filter_map(|nth, blob| {
                let key = keys.as_ref().and_then(|keys| array_value_to_string(keys, nth).ok());
                let label = match key.map(|key| extension_part(&key)) {
                    None if is_scalar => name.clone(),
                    None => format!("{name}.{nth}"),
                    Some(key) if (1..=LONGEST_LABEL).contains(&key.len()) => {
                        format!("{name}.{key}")
                    }
                    Some(_) => format!("{name}.~{nth}"),
                };
                let (is_only, url_extension) =
                    (is_scalar && self.media.len() == 1, extensions.remove(&nth).flatten());
                all.push(Found { blob, label, is_only, url_extension });
                Some(())
            });
        }
        Ok(all)
    }

    fn extension_of(&self, found: &Found, head: &[u8]) -> String {
        let extension = (self.extension.as_deref())
            .or_else(|| infer::get(head).map(|kind| kind.extension()))
            .or(found.url_extension.as_deref())
            .unwrap_or("bin");
        let is_taken = extension.eq_ignore_ascii_case("json")
            || (extension.eq_ignore_ascii_case("txt") && self.caption.is_some());
        match found.is_only && !is_taken {
            true => extension.to_owned(),
            // Loaders unpack `NAME.pkl.gz` and then decode it as `pkl`, and a MAP's key can be `pkl`.
            false if extension == "gz" && found.label.contains('.') => {
                format!("{}.gzip", found.label)
            }
            false => format!("{}.{extension}", found.label),
        }
    }
}

/// Capitals are escaped too, since readers ignore an extension's letter case.
fn extension_part(text: &str) -> String {
    escape(text, |letter| letter.is_alphanumeric() && letter.to_lowercase().eq([letter]))
}

fn is_extension(text: &str) -> bool {
    (1..=8).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

fn url_extension(element: Element) -> Option<String> {
    let Location::Url(url) = element.location else { return None };
    let url = url::Url::parse(&url).ok()?;
    let extension = std::path::Path::new(url.path()).extension()?.to_str()?;
    Some(extension.to_ascii_lowercase()).filter(|it| HARMLESS.split(' ').any(|known| known == it))
}
