//! A record as Kafka holds it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers, Message};
use serde::{Deserialize, Serialize};

/// One record of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The partition that holds it.
    pub partition: i32,
    /// Its place in that partition.
    pub offset: i64,
    /// Milliseconds since 1970, as the producer or the broker set them.
    pub timestamp: Option<i64>,
    /// The key, if it has one.
    #[serde(with = "serde_bytes")]
    pub key: Option<Vec<u8>>,
    /// The value, or `None` for a tombstone.
    #[serde(with = "serde_bytes")]
    pub value: Option<Vec<u8>>,
    /// The headers' names and values, in order. One whose name is not UTF-8 is left out.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

/// A record's value as a type of yours, with where it came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decoded<T> {
    /// The partition that holds it.
    pub partition: i32,
    /// Its place in that partition.
    pub offset: i64,
    /// Milliseconds since 1970, as the producer or the broker set them.
    pub timestamp: Option<i64>,
    /// The value.
    pub value: T,
}

impl Record {
    pub(crate) fn of(message: &BorrowedMessage) -> Self {
        Self {
            partition: message.partition(),
            offset: message.offset(),
            timestamp: message.timestamp().to_millis(),
            key: message.key().map(<[u8]>::to_vec),
            value: message.payload().map(<[u8]>::to_vec),
            headers: message.headers().map(copy_headers).unwrap_or_default(),
        }
    }

    pub(crate) fn size(&self) -> usize {
        let headers = self.headers.iter().map(|(_, value)| value);
        headers.chain([&self.key, &self.value]).flatten().map(Vec::len).sum()
    }
}

fn copy_headers(headers: &BorrowedHeaders) -> Vec<(String, Option<Vec<u8>>)> {
    // `rdkafka` panics on a name that is not UTF-8, and has no other way to read headers.
    let get = |index| catch_unwind(AssertUnwindSafe(|| headers.try_get(index))).ok()?;
    let all = (0..headers.count()).filter_map(get);
    all.map(|header| (header.key.to_owned(), header.value.map(<[u8]>::to_vec))).collect()
}
