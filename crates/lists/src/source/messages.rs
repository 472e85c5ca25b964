//! Rows from the messages of a log such as Kafka. Each is a JSON record or a bare URL.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, Field, Schema, SchemaRef};
use arrow_select::filter::filter_record_batch;
use blobflow_columns::convert::fits;
use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::{Counter, TaskContext};

use super::bad_records::{BadEntry, BadPlace, BadRecords};
use crate::ListError;
use crate::choosing::Fit;
use crate::filter::{FilterError, RowFilter};
use crate::formats::{
    Json, Key, Members, Parser, Shapes, find, parse, shown_names, standardised, text_field, text_of,
};
use crate::names::{same_name, trim};
use crate::setting::{FETCH, TOPIC_BAD_RECORDS, TOPIC_COLUMNS, TOPIC_REGISTRY};

/// One message, and where it is.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are Kafka's")]
pub struct Message<'a> {
    pub partition: i32,
    pub offset: i64,
    pub key: Option<&'a [u8]>,
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    /// For a value in another format: its JSON, or what is wrong with it.
    pub json: Option<&'a Result<String, String>>,
}

/// Why messages cannot be turned into rows.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum MessageError {
    /// A setting names a column that the records lack.
    #[error(
        "the records of {topic} have no key {column:?}, only {found:?}. Name the URL's key with \
         {FETCH}, or a key that later records will have with {TOPIC_COLUMNS}"
    )]
    #[non_exhaustive]
    MissingColumn { topic: String, column: String, found: Vec<String> },
    /// A record gives no row, and there is no file to set it aside in.
    #[error(
        "{topic}, partition {partition}, offset {offset}: {problem}. To set such records aside and \
         go on, name a file for them in {TOPIC_BAD_RECORDS}"
    )]
    #[non_exhaustive]
    BadRecord { topic: String, partition: i32, offset: i64, problem: String },
    /// The condition cannot be applied to the columns.
    #[error(transparent)]
    Filter(#[from] FilterError),
    /// The records have too many keys, or the file for bad records cannot be used.
    #[error(transparent)]
    List(#[from] ListError),
    /// A batch cannot be built.
    #[error("cannot make rows of the records: {0}")]
    Batch(#[from] ArrowError),
}

/// Which columns a topic's messages have, and which of their rows are wanted.
#[derive(Clone, Debug, Default)]
pub struct MessageFormat {
    topic: String,
    sampled: Vec<Field>,
    /// The columns of URLs. Bare URLs go into the first.
    pub required: Vec<String>,
    /// Columns of text, beside those of the sample or the target.
    pub columns: Vec<String>,
    /// Empty for all columns.
    pub select: Vec<String>,
    /// The condition that rows must match.
    pub filter: Option<RowFilter>,
    /// Without one, a bad record is an error.
    pub bad_records: Option<PathBuf>,
    /// The columns of the table that the rows will be written to.
    pub target: Option<SchemaRef>,
    /// The columns that a tombstone's key gives.
    pub key: Vec<String>,
    /// The column that marks a delete. Without one, tombstones are left out.
    pub row_kind: Option<String>,
    /// Whether columns of numbers and booleans keep their types. Otherwise they are text.
    pub is_typed: bool,
}

impl MessageFormat {
    /// A format with no columns yet. `topic` is shown in errors.
    pub fn new(topic: &str) -> Self {
        Self { topic: topic.to_owned(), ..Self::default() }
    }

    /// Takes the columns from the keys in `sample`. Bad records are passed over.
    ///
    /// `examples` stand for records that have a schema. Only their types can be relied on, so a
    /// sample with any other record gives text.
    pub fn learn<'a>(
        &mut self,
        sample: impl Iterator<Item = &'a [u8]>,
        examples: &[String],
    ) -> Result<(), MessageError> {
        let url = self.url_column();
        let mut sample = sample.filter_map(|value| as_json(value, url).ok()?).peekable();
        let mut shapes = Shapes::typed(self.is_typed && sample.peek().is_none());
        let examples = examples.iter().filter_map(|json| as_json(json.as_bytes(), url).ok()?);
        for json in sample.map(|json| json as Cow<str>).chain(examples) {
            shapes.add(&standardised(&json)).map_err(ListError::unreadable(&self.topic))?;
        }
        self.sampled = shapes.into_fields();
        Ok(())
    }

    /// The columns of the batches.
    pub fn schema(&self) -> Result<SchemaRef, MessageError> {
        let (_, read) = self.reader()?;
        Ok(read.project(&self.emitted(&read))?.into())
    }

    /// Makes one task's decoder. It blocks, to read the file of bad records.
    pub fn decoder(&self, context: &TaskContext) -> Result<MessageDecoder, MessageError> {
        let (json, read) = self.reader()?;
        let emitted = self.emitted(&read);
        Ok(MessageDecoder {
            fit: Fit::new(&read, &emitted, self.target.as_deref()),
            bad_records: BadRecords::open(self.bad_records.as_deref(), context)?,
            filter: self.filter.clone().map(|filter| (filter, context.counter("left_out.where"))),
            format: self.clone(),
            context: context.clone(),
            json,
            read,
            emitted,
        })
    }

    fn url_column(&self) -> &str {
        self.required.first().map_or("url", String::as_str)
    }

    fn is_emitted(&self, name: &str) -> bool {
        let mut wanted = self.select.iter().chain(&self.required).chain(&self.row_kind);
        self.select.is_empty() || wanted.any(|it| same_name(it, name))
    }

    fn emitted(&self, read: &Schema) -> Vec<usize> {
        (0..read.fields().len()).filter(|at| self.is_emitted(read.field(*at).name())).collect()
    }

    /// The parser of the columns that are emitted or filtered on, and their schema.
    fn reader(&self) -> Result<(Json, SchemaRef), MessageError> {
        let filtered = || self.filter.iter().flat_map(RowFilter::columns);
        let mut fields = self
            .target
            .as_deref()
            .map_or_else(|| self.sampled.clone(), |it| decodable(it, self.is_typed));
        let mut named: Vec<&str> = self.columns.iter().map(String::as_str).collect();
        if fields.is_empty() {
            named.push(self.url_column());
            let wanted = self.required.iter().chain(&self.select).chain(&self.key);
            named.extend(wanted.chain(filtered()).map(String::as_str));
        } else if self.target.is_some() && !self.select.is_empty() {
            // The table lacks the columns that were only filtered on.
            named.extend(filtered().map(String::as_str));
        }
        for name in named.into_iter().chain(self.row_kind.as_deref()) {
            if find(fields.iter(), name).is_none() {
                fields.push(text_field(name));
            }
        }
        let mut wanted = self.required.iter().chain(&self.select).chain(filtered());
        if let Some(column) = wanted.find(|name| find(fields.iter(), name).is_none()) {
            let found = shown_names(&fields);
            let (topic, column) = (self.topic.clone(), column.clone());
            return Err(MessageError::MissingColumn { topic, column, found });
        }
        fields.retain(|it| {
            self.is_emitted(it.name()) || filtered().any(|name| same_name(name, it.name()))
        });
        let mut json = Json::for_messages(&fields, !self.select.is_empty(), self.is_typed);
        let read = Arc::new(Schema::new(typed(&fields, &mut json)));
        self.filter.iter().try_for_each(|filter| filter.check(&read))?;
        Ok((json, read))
    }
}

/// `fields` with the types that `json` reads them as.
fn typed(fields: &[Field], json: &mut Json) -> Vec<Field> {
    let columns = fields.iter().zip(json.finish());
    columns
        .map(|(field, empty)| Field::new(field.name(), empty.data_type().clone(), true))
        .collect()
}

/// The columns of `target` that a JSON value can fill.
fn decodable(target: &Schema, is_typed: bool) -> Vec<Field> {
    let wanted: Vec<_> = target.fields().iter().map(|field| Field::clone(field)).collect();
    let pairs =
        typed(&wanted, &mut Json::for_messages(&wanted, false, is_typed)).into_iter().zip(wanted);
    pairs
        .filter(|(read, wanted)| fits(read.data_type(), wanted.data_type()))
        .map(|it| it.0)
        .collect()
}

/// Confluent's serializers put a zero byte and the id of a schema before a record.
fn unframed(bytes: &[u8]) -> &[u8] {
    if let [0, _, _, _, _, rest @ ..] = bytes { rest } else { bytes }
}

/// The value as a JSON object, or `None` if it is blank.
fn as_json<'a>(value: &'a [u8], url_column: &str) -> Result<Option<Cow<'a, str>>, String> {
    let is_framed = value.len() != unframed(value).len();
    let value = unframed(value);
    if is_framed && !value.trim_ascii_start().starts_with(b"{") && !value.starts_with(b"\"") {
        return Err(format!(
            "it has a schema's id and no JSON, as Avro and Protobuf records do; for Avro, set \
             {TOPIC_REGISTRY}"
        ));
    }
    let text = trim(str::from_utf8(value).map_err(|_| "it is not UTF-8 text")?);
    let quoted = |text| serde_json::Value::from(text).to_string();
    let is_scheme = |it: &str| {
        it.starts_with(|c: char| c.is_ascii_alphabetic())
            && it.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let is_url = || {
        let has_scheme = text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme));
        (has_scheme || text.starts_with('/') || text.starts_with("data:"))
            && !text.contains(char::is_control)
    };
    let url = match text.bytes().next() {
        None => return Ok(None),
        Some(b'{') => return Ok(Some(text.into())),
        Some(b'"') => quoted(
            serde_json::from_str::<String>(text)
                .map_err(|it| format!("invalid JSON string: {it}"))?,
        ),
        _ if is_url() => quoted(text.to_owned()),
        _ => return Err("it is neither a JSON object nor a URL".to_owned()),
    };
    Ok(Some(format!("{{{}:{url}}}", quoted(url_column.to_owned())).into()))
}

/// The value of each of `columns` in a message's key.
fn key_values<'a>(key: &'a [u8], columns: &[String]) -> Option<Vec<Cow<'a, str>>> {
    // A binary number has zeros in front too.
    let json = Some(unframed(key)).filter(|it| matches!(it, [b'{', .., b'}'] | [b'"', .., b'"']));
    let text = str::from_utf8(json.unwrap_or(key)).ok()?;
    if let Ok(Members(all)) = parse(text) {
        let value_of = |column: &String| {
            let (_, value) = all.iter().find(|(Key(name), _)| same_name(name, column))?;
            text_of(value).ok()?
        };
        return columns.iter().map(value_of).collect();
    }
    // A number or an Avro record in binary form has control characters.
    let is_plain = columns.len() == 1 && !text.contains(char::is_control);
    is_plain.then(|| vec![serde_json::from_str::<String>(text).map_or(text.into(), Cow::Owned)])
}

/// Turns one task's messages into batches.
pub struct MessageDecoder {
    format: MessageFormat,
    context: TaskContext,
    json: Json,
    read: SchemaRef,
    emitted: Vec<usize>,
    /// With the count of the rows that it leaves out.
    filter: Option<(RowFilter, Counter)>,
    fit: Fit,
    bad_records: BadRecords,
}

impl MessageDecoder {
    /// The wanted rows of `messages`. It blocks until the bad ones are set aside durably.
    ///
    /// It sets `is_keyed_otherwise` once a message's key differs from its row's. A tombstone would
    /// then delete another row, so the caller must keep that with its position.
    pub fn decode<'a>(
        &mut self,
        messages: impl Iterator<Item = Message<'a>>,
        is_keyed_otherwise: &mut bool,
    ) -> Result<RecordBatch, MessageError> {
        let (mut good, mut bad, mut deletes, mut keyed) =
            (Vec::new(), Vec::new(), Vec::new(), None);
        let mut tombstones = 0;
        for message in messages {
            let json = match (message.value, message.key, &self.format.row_kind) {
                (Some(value), ..) => match message.json {
                    None => as_json(value, self.format.url_column()),
                    Some(Ok(json)) => as_json(json.as_bytes(), self.format.url_column()),
                    Some(Err(problem)) => Err(problem.clone()),
                },
                (None, Some(key), Some(row_kind)) => self.as_delete(key, row_kind),
                (None, key, _) => {
                    tombstones += u64::from(key.is_some());
                    continue;
                }
            };
            let Some(json) = json.transpose() else { continue };
            if let Err(problem) = json.and_then(|json| self.json.append(&json)) {
                bad.push((message, problem));
                continue;
            }
            match message.value {
                Some(_) => keyed = message.key.map(|key| (good.len(), key)).or(keyed),
                None => deletes.push(good.len()),
            }
            good.push(message);
        }
        if tombstones > 0 {
            self.context.counter("left_out.tombstone").add(tombstones);
        }
        let batch = RecordBatch::try_new(self.read.clone(), self.json.finish())?;
        let mut keep = vec![true; good.len()];
        if let Some((filter, left_out)) = &self.filter {
            let (matches, mut undecided) = filter.judge(&batch)?;
            keep = matches.values().iter().collect();
            deletes.iter().for_each(|row| keep[*row] = true);
            undecided.retain(|row, _| !keep[*row]);
            left_out.add((keep.iter().filter(|kept| !**kept).count() - undecided.len()) as u64);
            bad.extend(undecided.into_iter().map(|(row, problem)| (good[row], problem)));
        }
        let mut misfits = self.fit.misfits(&batch);
        // One row of each batch shows how the topic is keyed.
        *is_keyed_otherwise |= keyed.is_some_and(|(row, key)| self.differs(key, &batch, row));
        if *is_keyed_otherwise {
            let problem = format!(
                "it is a tombstone, but the topic's keys are not its {:?}",
                self.format.key
            );
            misfits.extend(deletes.into_iter().map(|row| (row, problem.clone())));
        }
        for (row, problem) in misfits {
            if std::mem::take(&mut keep[row]) {
                bad.push((good[row], problem));
            }
        }
        self.set_aside(&bad)?;
        Ok(filter_record_batch(&batch.project(&self.emitted)?, &BooleanArray::from(keep))?)
    }

    /// Without a file for them, fails with the first of these messages and its problem.
    fn set_aside(&self, bad: &[(Message, String)]) -> Result<(), MessageError> {
        let MessageFormat { topic, bad_records: file, .. } = &self.format;
        if let (None, [(first, problem), ..]) = (file, bad) {
            let (topic, Message { partition, offset, .. }) = (topic.clone(), *first);
            let problem = without_secrets(problem).into();
            return Err(MessageError::BadRecord { topic, partition, offset, problem });
        }
        let entries = bad.iter().map(|(message, problem)| {
            let place = BadPlace::InTopic { partition: message.partition, offset: message.offset };
            BadEntry::new(topic, place, problem, message.value.or(message.key).unwrap_or_default())
        });
        Ok(self.bad_records.append(entries)?)
    }

    /// The JSON record that deletes `key`.
    fn as_delete(&self, key: &[u8], row_kind: &str) -> Result<Option<Cow<'static, str>>, String> {
        let values = key_values(key, &self.format.key).ok_or_else(|| {
            let or_text = if self.format.key.len() == 1 { ", nor plain text" } else { "" };
            format!(
                "it is a tombstone whose key is no JSON object with {:?}{or_text}",
                self.format.key
            )
        })?;
        let members =
            self.format.key.iter().map(String::as_str).zip(values).chain([(row_kind, "-D".into())]);
        Ok(Some(serde_json::Value::from_iter(members).to_string().into()))
    }

    fn differs(&self, key: &[u8], batch: &RecordBatch, row: usize) -> bool {
        let cell = |name: &str| {
            let column = batch.column(find(self.read.fields().iter().map(|it| &**it), name)?);
            let is_scalar = !column.data_type().is_nested();
            is_scalar.then(|| array_value_to_string(column, row).ok())?
        };
        let values = key_values(key, &self.format.key).unwrap_or_default();
        self.format
            .key
            .iter()
            .zip(values)
            .any(|(name, value)| cell(name).is_some_and(|it| it != value))
    }
}
