//! A record that is yet to be written.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{KafkaError, Record};

/// A record for a [`KafkaSink`](crate::KafkaSink). Its timestamp is that of its commit.
///
/// ```
/// use blobflow_kafka::NewRecord;
///
/// let upload = NewRecord::new("http://example.com/a.jpg").key("a").header("origin", "crawl");
/// let removal = NewRecord::tombstone("a");
/// ```
// Checkpoints hold these fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct NewRecord {
    #[serde(with = "serde_bytes")]
    pub(super) key: Option<Vec<u8>>,
    #[serde(with = "serde_bytes")]
    pub(super) value: Option<Vec<u8>>,
    pub(super) headers: Vec<(String, Option<ByteBuf>)>,
}

impl NewRecord {
    /// A record with this value and no key.
    pub fn new(value: impl Into<Vec<u8>>) -> Self {
        Self { key: None, value: Some(value.into()), headers: Vec::new() }
    }

    /// A record whose value is `value` as JSON.
    pub fn json(value: &impl Serialize) -> Result<Self, KafkaError> {
        let not_json = |cause: serde_json::Error| KafkaError::NotJson { cause: cause.to_string() };
        serde_json::to_vec(value).map(Self::new).map_err(not_json)
    }

    /// A record with no value, which deletes `key` from a compacted topic.
    pub fn tombstone(key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), value: None, headers: Vec::new() }
    }

    /// Sets the key.
    pub fn key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), Some(ByteBuf::from(value))));
        self
    }

    /// The most bytes that it takes in a batch of its own.
    pub(super) fn size(&self) -> usize {
        // A batch's header has 61 bytes, a record's up to 36, and a header's lengths up to 10.
        const FRAME: usize = 61 + 36;
        let header = |(name, value): &(String, Option<ByteBuf>)| {
            10 + name.len() + value.as_ref().map_or(0, |it| it.len())
        };
        let parts = self.key.iter().chain(&self.value).map(Vec::len);
        FRAME + parts.chain(self.headers.iter().map(header)).sum::<usize>()
    }
}

impl From<String> for NewRecord {
    fn from(value: String) -> Self {
        Self::new(value)
    }
}

impl From<Vec<u8>> for NewRecord {
    fn from(value: Vec<u8>) -> Self {
        Self::new(value)
    }
}

/// Keeps the key, the value and the headers.
impl From<Record> for NewRecord {
    fn from(Record { key, value, headers, .. }: Record) -> Self {
        let headers = headers.into_iter().map(|(name, value)| (name, value.map(ByteBuf::from)));
        Self { key, value, headers: headers.collect() }
    }
}
