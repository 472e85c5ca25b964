//! The rows that a Parquet file beside tars lists as failed. Each is NULL with its reason, for a retry.

use std::io;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_json::LineDelimitedWriter;
use arrow_schema::{DataType, Schema, SchemaRef};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::ErrorLine;
use blobflow_columns::secrets::without_secrets;
use blobflow_fetch::Reason;
use blobflow_fetch::attachment::Attachment;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::record::{Note, compose};
use super::{Reading, Sample, Samples};
use crate::BATCH_ROWS;
use crate::error::invalid;
use crate::formats::parquet::ParquetList;
use crate::formats::rows::{Cursor, Rows};
use crate::formats::shard::{Part, Shard};
use crate::formats::text::buffer::Place;

/// How img2dataset 1.47 words its failures, in the order in which they are tried.
const MESSAGES: [(&str, Reason); 14] = [
    ("HTTP Error 404", Reason::NotFound),
    ("HTTP Error 3", Reason::Redirect),
    ("HTTP Error 4", Reason::Http4xx),
    ("HTTP Error 5", Reason::Http5xx),
    ("X-Robots-Tag", Reason::OptedOut),
    ("hash mismatch", Reason::HashMismatch),
    ("image too small", Reason::TooSmall),
    ("image area too large", Reason::TooManyPixels),
    ("aspect ratio too large", Reason::AspectRatio),
    ("timed out", Reason::Timeout),
    ("name resolution", Reason::Resolver),
    ("Errno -", Reason::Dns),
    ("SSL", Reason::Tls),
    ("unknown url type", Reason::InvalidUri),
];

pub(super) struct Failures {
    reading: Reading,
    rows: ParquetList,
    schema: SchemaRef,
    records: u64,
}

impl Failures {
    pub fn open(reading: Reading) -> io::Result<Self> {
        let rows = Self::all_rows(&reading)?;
        let fields = rows.fields()?.into_iter().map(|field| field.with_nullable(true));
        Ok(Self {
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            reading,
            rows,
            records: 0,
        })
    }

    fn all_rows(Reading { file, stop, .. }: &Reading) -> io::Result<ParquetList> {
        ParquetList::open(file, &[], &Part { shard: Shard::WHOLE, columns: Vec::new() }, stop)
    }

    /// The next failed rows of all shards.
    fn read(&mut self) -> io::Result<Option<Vec<Sample>>> {
        let Some(stretch) = self.rows.read(BATCH_ROWS)? else { return Ok(None) };
        let cast = |(values, field): (_, &Arc<arrow_schema::Field>)| {
            arrow_cast::cast(values, field.data_type())
        };
        let columns = stretch.arrays.iter().map(|it| &**it).zip(self.schema.fields()).map(cast);
        let rows = columns
            .collect::<Result<_, _>>()
            .and_then(|all| RecordBatch::try_new(self.schema.clone(), all));
        let rows = rows.map_err(invalid)?;
        let text = |name| arrow_cast::cast(rows.column_by_name(name)?, &DataType::Utf8).ok();
        let has_failed: BooleanArray = match (text("__shard__"), text("status")) {
            (Some(shards), _) => shards.as_string::<i32>().iter().map(|it| it.is_none()).collect(),
            (_, Some(status)) => {
                let has_failed =
                    |it: Option<&str>| it.is_some_and(|it| it.starts_with("failed_to_"));
                status.as_string::<i32>().iter().map(has_failed).collect()
            }
            _ => return Ok(None),
        };
        let mut lines = LineDelimitedWriter::new(Vec::new());
        let written = filter_record_batch(&rows, &has_failed).and_then(|rows| lines.write(&rows));
        written.map_err(invalid)?;
        let lines = bytes::Bytes::from(lines.into_inner());
        // A retry would make these untrue.
        let left_out =
            [&self.reading.filled[..], &["status".into(), "error_message".into()]].concat();
        let sample = |(row, line): (usize, &[u8])| {
            let (number, values): (_, Map<_, _>) =
                (self.rows.cursor_after(row).1, serde_json::from_slice(line).unwrap_or_default());
            let name = format!("the failed row {number}");
            let note =
                Note { name: name.clone(), column: "json".into(), bytes: lines.slice_ref(line) };
            // With no attachment, its URL would be fetched.
            let error =
                error_in(&values).unwrap_or(format!("{}: it had no media", Reason::Filtered));
            // img2dataset's samples have their caption as a file too.
            let caption = values
                .get("caption")
                .and_then(Value::as_str)
                .filter(|_| values.contains_key("status"));
            let caption = caption.map(|text| Note {
                name: name.clone(),
                column: "txt".into(),
                bytes: text.to_owned().into(),
            });
            let notes: Vec<_> = [note].into_iter().chain(caption).collect();
            let end = Cursor { records: 0, place: Place::after(0, number) };
            Sample {
                name,
                record: compose(None, &notes, &left_out),
                bodies: vec![(0, Attachment::Failed(error))],
                deal: xxh3_64(line),
                end,
            }
        };
        Ok(Some(
            has_failed
                .values()
                .set_indices()
                .zip(lines.split(|byte| *byte == b'\n'))
                .map(sample)
                .collect(),
        ))
    }
}

/// A download has an error column, and img2dataset a message.
fn error_in(row: &Map<String, Value>) -> Option<String> {
    let text = |key: &str| row.get(key).and_then(Value::as_str);
    let mut own = row.keys().filter(|key| key.ends_with("_error")).filter_map(|key| text(key));
    if row.contains_key("__key__") {
        return own.find_map(|lines| Some(ErrorLine::all_in(lines).next()?.text.to_owned()));
    }
    let message = text("error_message").unwrap_or("it failed").replace(char::is_control, " ");
    let reason = match MESSAGES.iter().find(|(words, _)| message.contains(words)) {
        Some((_, reason)) => *reason,
        None if text("status") == Some("failed_to_resize") => Reason::BadImage,
        None => Reason::Connect,
    };
    Some(format!("{reason}: img2dataset: {:.300}", without_secrets(&message)))
}

impl Samples for Failures {
    fn examples(&mut self) -> io::Result<Vec<Sample>> {
        let mut examples = Vec::new();
        while examples.is_empty()
            && let Some(more) = self.read()?
        {
            examples = more;
        }
        self.seek(Cursor::default()).map(|()| examples)
    }

    fn seek(&mut self, cursor: Cursor) -> io::Result<()> {
        (self.rows, self.records) = (Self::all_rows(&self.reading)?, cursor.records);
        self.rows.seek(&self.reading.file, Cursor { records: cursor.place.offset, ..cursor })
    }

    fn next(&mut self) -> io::Result<Option<Vec<Sample>>> {
        let Some(mut rows) = self.read()? else { return Ok(None) };
        rows.retain(|row| self.reading.shard.owns(row.deal));
        for row in &mut rows {
            self.records += 1;
            row.end.records = self.records;
        }
        Ok(Some(rows))
    }

    fn stored_bytes_read(&self) -> u64 {
        self.rows.stored_bytes_read()
    }
}
