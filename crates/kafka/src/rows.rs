//! A topic of JSON records, Avro records or bare URLs, as Arrow batches.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::{io, thread};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_lists::setting::TOPIC_COLUMNS;
use blobflow_lists::{Message, MessageFormat, RowFilter};
use blobflow_runtime::CancellationToken;
use tokio::sync::oneshot;

use crate::avro::{Decoded, Decoder, framed};
use crate::client::Client;
use crate::reader::Reader;
use crate::setting::START;
use crate::{Kafka, KafkaError, KafkaSource, Record, SchemaRegistry, Start};

const SAMPLE_RECORDS: usize = 10_000;
const SAMPLE_BYTES: usize = 32 << 20;
/// A job that starts near the end learns its columns from this many offsets before the end.
const SAMPLE_LOOK_BACK: i64 = 1000;

/// Decodes each record's value into a row, as a line of a JSON Lines list is decoded. A value may
/// also be a bare URL, or Avro with [`KafkaRows::registry`]. A blank value gives no row, and nor does a tombstone without
/// [`KafkaRows::deletes`].
///
/// ```no_run
/// use blobflow_kafka::{Kafka, KafkaRows};
///
/// # fn add(job: &blobflow_runtime::Job) {
/// let rows = KafkaRows::new(Kafka::new("localhost:9092", "uploads"))
///     .columns(["id", "url"])
///     .bad_records("bad.jsonl");
/// job.parallel_source("uploads", 2, || rows.batches())
///     .for_each(|batch| println!("{} rows", batch.num_rows()));
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct KafkaRows {
    kafka: Kafka,
    format: MessageFormat,
    registry: Option<SchemaRegistry>,
}

impl KafkaRows {
    /// Decodes the records of `kafka`.
    pub fn new(kafka: Kafka) -> Self {
        Self { format: MessageFormat::new(kafka.topic()), kafka, registry: None }
    }

    /// Decodes the values and keys that name an Avro schema of `registry`, each with its own schema.
    ///
    /// Integers, floats and booleans keep their types. Dates and times become ISO 8601 text,
    /// decimals become digits, and bytes become Base64. A field that a record's schema lacks is NULL.
    /// A job that has started waits out an outage of the registry.
    pub fn registry(mut self, registry: SchemaRegistry) -> Self {
        (self.registry, self.format.is_typed) = (Some(registry), true);
        self
    }

    /// Names a column of URLs. Bare URLs go into the first one, or into `url` if none is named.
    pub fn require(mut self, column: impl Into<String>) -> Self {
        self.format.required.push(column.into());
        self
    }

    /// Adds columns of text, beside those that [`KafkaRows::schema`] finds. A record with a key
    /// that has no column is a bad record.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.format.columns.extend(names.into_iter().map(Into::into));
        self
    }

    /// Keeps only these columns and the required ones, and ignores all other keys.
    pub fn select(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.format.select.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Keeps only the rows that match.
    pub fn filter(mut self, filter: RowFilter) -> Self {
        self.format.filter = Some(filter);
        self
    }

    /// Turns each tombstone into a row with `-D` in the column `row_kind`, and with the record's key
    /// in the columns `key`. Give that column to the sink's `row_kind`.
    ///
    /// A record's key is a JSON object with these columns or, for one column, the value itself. Any
    /// other tombstone is a bad record. [`KafkaRows::filter`] lets all deletes through.
    pub fn deletes(
        mut self,
        key: impl IntoIterator<Item = impl Into<String>>,
        row_kind: impl Into<String>,
    ) -> Self {
        self.format.key = key.into_iter().map(Into::into).collect();
        self.format.row_kind = Some(row_kind.into());
        self
    }

    /// Appends each record that gives no row to this file, once, with its partition and offset. By
    /// default such a record fails the job.
    pub fn bad_records(mut self, path: impl Into<PathBuf>) -> Self {
        self.format.bad_records = Some(path.into());
        self
    }

    /// Takes the columns from an existing table, in place of a sample. A record with a value that
    /// its column cannot hold is a bad record.
    pub fn fit_to(mut self, target: SchemaRef) -> Self {
        self.format.target = Some(target);
        self
    }

    /// Settles the batches' columns, and returns them.
    ///
    /// Without [`KafkaRows::fit_to`] they are the keys in a sample of the whole topic, whatever the
    /// shard, and the fields of its newest schema. If the topic is empty,
    /// no columns are named and the source never ends, this waits for a first record. It
    /// refuses [`Start::Latest`] then, which no job has saved yet.
    pub async fn schema(&mut self) -> Result<SchemaRef, KafkaError> {
        if self.format.target.is_none() {
            let mut sample = sample(self.kafka.clone().until_end(true)).await?;
            let mut examples = self.take_examples(&mut sample).await?;
            let is_empty = sample.is_empty() && examples.is_empty();
            if is_empty && self.format.columns.is_empty() && !self.kafka.until_end {
                if self.kafka.start == Start::Latest {
                    return Err(KafkaError::setting(format!(
                        "{} is empty, and a job that waits for its columns cannot save where it \
                         begins; set {START} to earliest, which is the same place, or name \
                         the keys in {TOPIC_COLUMNS}",
                        self.kafka.topic
                    )));
                }
                tracing::info!(
                    "{} is empty; waiting for a record to give the columns",
                    self.kafka.topic
                );
                sample = self::sample(self.kafka.clone()).await?;
                examples = self.take_examples(&mut sample).await?;
            }
            let values = sample.iter().filter_map(|record| record.value.as_deref());
            self.format.learn(values, &examples)?;
        }
        Ok(self.format.schema()?)
    }

    /// Takes the Avro records out of `sample`. Gives an example of each of their schemas, and of the
    /// topic's newest, whose records may come only after the sample.
    async fn take_examples(&self, sample: &mut Vec<Record>) -> Result<Vec<String>, KafkaError> {
        let Some(registry) = &self.registry else { return Ok(Vec::new()) };
        let token = CancellationToken::new();
        let _stops_the_thread = token.clone().drop_guard();
        let mut avro = Decoder::for_sample(registry, &self.kafka, token)?;
        let (records, (reply, answer)) = (std::mem::take(sample), oneshot::channel());
        let split = move || -> Result<_, KafkaError> {
            let (mut examples, mut others, mut ids) = (Vec::new(), Vec::new(), BTreeSet::new());
            for record in records {
                let value = record.value.as_deref().unwrap_or_default();
                let id = framed(value).map(|it| it.0);
                if ids.contains(&id) {
                    continue;
                }
                match avro.example(value)? {
                    Some(example) => {
                        ids.insert(id);
                        examples.push(example);
                    }
                    None => others.push(record),
                }
            }
            examples.extend(avro.newest_example()?);
            Ok((examples, others))
        };
        thread::Builder::new()
            .name("kafka-schemas".to_owned())
            .spawn(|| drop(reply.send(split())))?;
        let (examples, others) = answer.await.map_err(io::Error::other)??;
        *sample = others;
        Ok(examples)
    }

    /// Makes one task's source of batches. Unless [`KafkaRows::schema`] was called, they have only
    /// the columns that are named.
    pub fn batches(&self) -> KafkaSource<RecordBatch> {
        let Self { kafka, format, registry } = self.clone();
        KafkaSource::new(self.kafka.clone(), move |context| {
            let (mut decoder, needs_keys) = (format.decoder(context)?, format.row_kind.is_some());
            let avro = registry.as_ref().map(|it| Decoder::for_task(it, &kafka.topic, context));
            let mut avro = avro.transpose()?;
            Ok(Box::new(move |mut records, is_keyed_otherwise| {
                let mut values = Vec::new();
                if let Some(avro) = &mut avro {
                    for record in &mut records {
                        values.push(decode(avro, record, needs_keys)?);
                    }
                }
                let values = values.iter().map(Option::as_ref).chain(std::iter::repeat(None));
                let messages = records.iter().zip(values).map(message);
                let batch = decoder.decode(messages, is_keyed_otherwise)?;
                Ok(Some(batch).into_iter().filter(|batch| batch.num_rows() > 0).collect())
            }))
        })
    }
}

/// Gives the record's value if it is Avro, and replaces such a key with its JSON.
fn decode(
    avro: &mut Decoder,
    record: &mut Record,
    needs_key: bool,
) -> Result<Option<Decoded>, KafkaError> {
    if let Some(key) = record.key.as_mut().filter(|_| needs_key)
        && let Some(Ok(json)) = avro.decode(key)?
    {
        *key = json.into_bytes();
    }
    avro.decode(record.value.as_deref().unwrap_or_default())
}

fn message<'a>((record, json): (&'a Record, Option<&'a Decoded>)) -> Message<'a> {
    let (key, value) = (record.key.as_deref(), record.value.as_deref());
    Message { partition: record.partition, offset: record.offset, key, value, json }
}

/// Reads some records with values, and commits nothing. If `kafka` never ends, it waits for at least one.
async fn sample(kafka: Kafka) -> Result<Vec<Record>, KafkaError> {
    let (reply, answer) = oneshot::channel();
    thread::Builder::new().name("kafka-sample".to_owned()).spawn(move || {
        let mut sample = Vec::new();
        // The client closes after the reply is sent, since that can take a while.
        let client = match Client::new(&kafka) {
            Ok(client) => Arc::new(client),
            Err(error) => return drop(reply.send(Err(error))),
        };
        let enough = if kafka.until_end { SAMPLE_RECORDS } else { 1 };
        let (mut reader, mut bytes) = (Reader::new(kafka, client, None, |_| true), 0);
        reader.look_back = SAMPLE_LOOK_BACK;
        while sample.len() < enough
            && bytes < SAMPLE_BYTES
            && !reader.has_ended()
            && !reply.is_closed()
        {
            let records = match reader.read() {
                Ok(records) => records,
                Err(error) => return drop(reply.send(Err(error))),
            };
            bytes += records.iter().map(Record::size).sum::<usize>();
            sample.extend(records.into_iter().filter(|record| record.value.is_some()));
        }
        drop(reply.send(Ok(sample)));
    })?;
    answer.await.map_err(io::Error::other)?
}
