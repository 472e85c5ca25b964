//! How far a partition has been read, and whether it is still the same log.
//!
//! `rdkafka` does not give a topic's id. So a position also holds a hash of the last record read,
//! and reading resumes at that record, to compare it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::shard::Shard;
use crate::{Kafka, KafkaError, Record};

pub(crate) type Positions = BTreeMap<i32, PartitionPosition>;

/// How far a job has read one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionPosition {
    version: Version,
    next: i64,
    last: Option<LastRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Version {
    First,
    /// The same, in a topic whose keys have differed from its rows' primary keys.
    KeyedOtherwise,
    /// Either of those, as one of several shards saves it.
    InShard {
        shard: Shard,
        is_keyed_otherwise: bool,
    },
}

/// Only transaction markers and aborted records lie between it and the next offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct LastRecord {
    offset: i64,
    hash: u64,
}

impl LastRecord {
    fn of(record: &Record) -> Self {
        let add = |seed, part: &Option<Vec<u8>>| {
            xxh3_64_with_seed(part.as_deref().unwrap_or_default(), seed)
        };
        let time = record.timestamp.unwrap_or(-1).cast_unsigned();
        Self { offset: record.offset, hash: add(add(time, &record.key), &record.value) }
    }
}

impl PartitionPosition {
    /// The offset that is read next.
    pub fn offset(&self) -> i64 {
        self.next
    }

    pub(crate) fn at(next: i64) -> Self {
        Self { version: Version::First, next, last: None }
    }

    pub(crate) fn is_keyed_otherwise(&self) -> bool {
        matches!(
            self.version,
            Version::KeyedOtherwise | Version::InShard { is_keyed_otherwise: true, .. }
        )
    }

    pub(crate) fn shard(&self) -> Shard {
        if let Version::InShard { shard, .. } = self.version { shard } else { Shard::WHOLE }
    }

    pub(crate) fn in_shard(self, shard: Shard) -> Self {
        let version = match (shard, self.is_keyed_otherwise()) {
            (Shard::WHOLE, false) => Version::First,
            (Shard::WHOLE, true) => Version::KeyedOtherwise,
            (shard, is_keyed_otherwise) => Version::InShard { shard, is_keyed_otherwise },
        };
        Self { version, ..self }
    }

    pub(crate) fn set_keyed_otherwise(&mut self) {
        self.version = Version::KeyedOtherwise;
    }

    /// Checks the position against the offsets that the partition `holds`, and returns the offset
    /// to fetch from.
    pub(crate) fn resume(
        &mut self,
        kafka: &Kafka,
        partition: i32,
        holds: std::ops::Range<i64>,
    ) -> Result<i64, KafkaError> {
        let (topic, next, earliest) = (kafka.topic.clone(), self.next, holds.start);
        if next > holds.end {
            let evidence =
                format!("it ends at offset {}, and the job has read up to {next}", holds.end);
            return Err(KafkaError::Replaced { topic, partition, evidence });
        }
        if next < earliest {
            if !kafka.skip_deleted {
                return Err(KafkaError::Deleted { topic, partition, next, earliest });
            }
            tracing::warn!(
                "skipping offsets {next} to {} of {topic}, partition {partition}, which Kafka has deleted",
                earliest - 1
            );
            (self.next, self.last) = (earliest, None);
        }
        Ok(self.last.map_or(self.next - 1, |last| last.offset).max(earliest))
    }

    /// Compares a record from before the next offset with the last one read. If there was none, as
    /// after a start at the end, it stands in for that.
    pub(crate) fn recognise(&mut self, kafka: &Kafka, record: &Record) -> Result<(), KafkaError> {
        let found = LastRecord::of(record);
        if *self.last.get_or_insert(found) == found {
            return Ok(());
        }
        let (topic, partition) = (kafka.topic.clone(), record.partition);
        let evidence = format!("offset {} holds another record now", record.offset);
        Err(KafkaError::Replaced { topic, partition, evidence })
    }

    /// Moves past `record`, unless the position is past it already.
    pub(crate) fn pass(&mut self, record: &Record) {
        if record.offset >= self.next {
            (self.next, self.last) = (record.offset + 1, Some(LastRecord::of(record)));
        }
    }

    /// Moves over offsets that hold no record to read.
    pub(crate) fn pass_markers(&mut self, next: i64) {
        self.next = self.next.max(next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checkpoints hold this hash, so it must never change.
    #[test]
    fn the_hash_of_a_record_is_stable() {
        let (key, value) = (Some(b"key".to_vec()), Some(b"value".to_vec()));
        let record = Record { timestamp: Some(1_700_000_000_000), key, value, ..Record::default() };
        assert_eq!(LastRecord::of(&record).hash, 17_629_559_436_160_551_306);
    }

    #[test]
    fn a_last_record_that_retention_has_deleted_is_no_loss() {
        let (kafka, mut position) = (Kafka::new("host", "topic"), PartitionPosition::at(0));
        position.pass(&Record { offset: 7, ..Record::default() });
        position.pass_markers(9);
        assert_eq!(position.resume(&kafka, 0, 7..9).unwrap(), 7);
        assert_eq!(position.resume(&kafka, 0, 9..9).unwrap(), 9);
        assert!(matches!(position.resume(&kafka, 0, 10..12), Err(KafkaError::Deleted { .. })));
        assert!(matches!(position.resume(&kafka, 0, 0..8), Err(KafkaError::Replaced { .. })));
    }
}
