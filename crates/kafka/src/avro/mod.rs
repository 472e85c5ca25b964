//! Turns Avro records in Confluent's framing into JSON. Every call blocks.
//!
//! A record is a zero byte, the id of its schema in four bytes, and then the datum. A fault of the
//! registry is waited out or is an error. Only a record that is itself wrong gives a problem.

mod datum;
mod http;
mod registry;
mod schema;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use blobflow_runtime::{CancellationToken, TaskContext};
use serde::Deserialize;

use self::http::Session;
pub use self::registry::SchemaRegistry;
use self::schema::WriterSchema;
use crate::{Kafka, KafkaError};

/// How long an id that the registry lacks is not asked for again.
const UNKNOWN_FOR: Duration = Duration::from_secs(10);
/// The cache starts afresh at this many ids.
const MOST_IDS: usize = 4096;
const MOST_REFERENCES: usize = 1000;

/// The JSON of a record, or what is wrong with it.
pub(crate) type Decoded = Result<String, String>;

enum Kind {
    Avro(Box<WriterSchema>),
    Json,
    Other(String),
    Unknown(Instant),
}

/// The registry's answer about an id or a version.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, Deserialize, PartialEq)]
struct Reference {
    subject: String,
    version: i64,
}

pub(crate) struct Decoder {
    session: Session,
    /// Where Confluent's serializers register the schemas of the topic's values.
    subject: String,
    kinds: HashMap<u32, Kind>,
}

impl Decoder {
    /// A decoder that waits out any outage.
    pub fn for_task(
        registry: &SchemaRegistry,
        topic: &str,
        task: &TaskContext,
    ) -> Result<Self, KafkaError> {
        let mut session = Session::new(registry, task.token().clone(), Duration::MAX)?;
        session.errors = task.counter("errors");
        Ok(Self::of(session, topic))
    }

    /// A decoder that gives up as a new job does.
    pub fn for_sample(
        registry: &SchemaRegistry,
        kafka: &Kafka,
        token: CancellationToken,
    ) -> Result<Self, KafkaError> {
        Ok(Self::of(Session::new(registry, token, kafka.start_timeout)?, &kafka.topic))
    }

    fn of(session: Session, topic: &str) -> Self {
        Self { session, subject: format!("{topic}-value"), kinds: HashMap::new() }
    }

    /// Gives `None` for bytes that name no schema, or one of JSON.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<Option<Decoded>, KafkaError> {
        let Some((id, datum)) = framed(bytes) else { return Ok(None) };
        Ok(match self.kind(id)? {
            Kind::Avro(schema) => Some(
                datum::to_json(schema, datum)
                    .map_err(|problem| format!("it is not Avro of its schema {id}: {problem}")),
            ),
            Kind::Json => None,
            Kind::Other(kind) => Some(Err(format!("its schema {id} is {kind}, which is not read"))),
            Kind::Unknown(_) => Some(Err(format!("the registry has no schema {id}"))),
        })
    }

    /// A record in JSON with every field of the schema of `bytes`, if that is Avro.
    pub fn example(&mut self, bytes: &[u8]) -> Result<Option<String>, KafkaError> {
        let Some((id, _)) = framed(bytes) else { return Ok(None) };
        Ok(self.kind(id)?.example())
    }

    /// The same for the topic's newest schema.
    pub fn newest_example(&mut self) -> Result<Option<String>, KafkaError> {
        let Some(entry) = self.version(&self.subject, "latest")? else { return Ok(None) };
        Ok(self.load(entry, &self.subject)?.example())
    }

    fn kind(&mut self, id: u32) -> Result<&Kind, KafkaError> {
        let is_stale = |it: &Kind| matches!(it, Kind::Unknown(at) if at.elapsed() >= UNKNOWN_FOR);
        if self.kinds.get(&id).is_none_or(is_stale) {
            let kind = self.fetch(id)?;
            if self.kinds.len() >= MOST_IDS {
                self.kinds.clear();
            }
            self.kinds.insert(id, kind);
        }
        Ok(&self.kinds[&id])
    }

    fn fetch(&self, id: u32) -> Result<Kind, KafkaError> {
        let ask = || self.session.get(&format!("schemas/ids/{id}"));
        let mut entry = ask()?;
        if entry.is_none() {
            // Another registry, or an emptied one, would make every record a bad one.
            if self.version(&self.subject, "latest")?.is_none() {
                return Err(self.session.fault(format!(
                    "it has neither the schema {id} nor the subject {}",
                    self.subject
                )));
            }
            // A replica may have been behind.
            entry = ask()?;
        }
        entry.map_or(Ok(Kind::Unknown(Instant::now())), |entry| self.load(entry, &id.to_string()))
    }

    fn version(&self, subject: &str, version: &str) -> Result<Option<Entry>, KafkaError> {
        const KEPT: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let subject = percent_encoding::utf8_percent_encode(subject, KEPT);
        self.session.get(&format!("subjects/{subject}/versions/{version}"))
    }

    fn load(&self, entry: Entry, name: &str) -> Result<Kind, KafkaError> {
        match entry.schema_type.as_deref() {
            None | Some("AVRO") => {}
            Some("JSON") => return Ok(Kind::Json),
            Some(other) => return Ok(Kind::Other(format!("{other:.20}"))),
        }
        let unusable = |why: String| self.session.fault(format!("its schema {name} {why}"));
        let (mut wanted, mut seen, mut texts) =
            (entry.references.unwrap_or_default(), Vec::new(), Vec::new());
        while let Some(reference) = wanted.pop() {
            if seen.contains(&reference) {
                continue;
            }
            if seen.len() == MOST_REFERENCES {
                return Err(unusable(format!("has over {MOST_REFERENCES} references")));
            }
            let Reference { subject, version } = &reference;
            let lacking = || unusable(format!("refers to {subject} {version}, which it lacks"));
            let found = self.version(subject, &version.to_string())?.ok_or_else(lacking)?;
            wanted.extend(found.references.unwrap_or_default());
            texts.push(found.schema);
            seen.push(reference);
        }
        let schema = WriterSchema::parse(&entry.schema, &texts);
        Ok(Kind::Avro(schema.map_err(|why| unusable(format!("is not Avro: {why}")))?.into()))
    }
}

impl Kind {
    fn example(&self) -> Option<String> {
        if let Self::Avro(schema) = self { Some(schema.example()) } else { None }
    }
}

/// The id and the datum. Ids count from 1, and a key that is a binary number has zeros in front.
pub(crate) fn framed(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, datum) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), datum)).filter(|(id, _)| (1..1 << 31).contains(id))
}
