//! librdkafka's consumer, and the questions that it asks the brokers. Every call blocks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use blobflow_runtime::lock;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError as ClientError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use crate::options::Options;
use crate::{Kafka, KafkaError, Record};

/// Receives librdkafka's messages.
pub(crate) struct Log {
    options: Options,
    last_error: Mutex<Option<String>>,
    has_new_id: AtomicBool,
}

impl ClientContext for Log {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // When a topic is made again, librdkafka goes on at the old offsets and says so only here.
        // The first change of id is from zero, which is all `A` in Base64.
        if message.split_once(" changed id from ").is_some_and(|it| !it.1.starts_with("AAAAAAAAAA"))
        {
            self.has_new_id.store(true, Ordering::Relaxed);
        }
        if !matches!(level, RDKafkaLogLevel::Debug) || self.options.debug().is_some() {
            tracing::debug!("librdkafka {facility}: {}", self.options.redact(message));
        }
    }

    fn error(&self, error: ClientError, reason: &str) {
        // "All brokers are down" follows the error that says why.
        let is_cause = |code| {
            code != RDKafkaErrorCode::AllBrokersDown && code != RDKafkaErrorCode::PartitionEOF
        };
        if error.rdkafka_error_code().is_some_and(is_cause) {
            *lock(&self.last_error) = Some(self.options.redact(reason));
        }
    }
}

impl ConsumerContext for Log {}

/// A consumer of one topic. Dropping it can block too, so only the crate's own threads hold it.
pub(crate) struct Client {
    pub consumer: BaseConsumer<Log>,
    topic: String,
}

impl Client {
    pub fn new(kafka: &Kafka) -> Result<Self, KafkaError> {
        let (last_error, has_new_id) = Default::default();
        let log = Log { options: kafka.options.clone(), last_error, has_new_id };
        let consumer = kafka.config()?.create_with_context(log);
        let consumer = consumer.map_err(|error| kafka.options.refusal(error))?;
        Ok(Self { consumer, topic: kafka.topic.clone() })
    }

    /// The next record or error, if one comes in time. A change of the topic's id is an error, and
    /// costs the record that follows it.
    pub fn poll(&self, wait: Duration) -> Option<KafkaResult<Record>> {
        let (polled, has_new_id) = (self.consumer.poll(wait), &self.consumer.context().has_new_id);
        if has_new_id.load(Ordering::Relaxed) {
            has_new_id.store(false, Ordering::Relaxed);
            return Some(Err(ClientError::MetadataFetch(RDKafkaErrorCode::UnknownTopic)));
        }
        Some(polled?.map(|message| Record::of(&message)))
    }

    /// librdkafka's own words for its last error, which say more than `error` does.
    pub fn cause_of(&self, error: &ClientError) -> String {
        let code =
            || error.rdkafka_error_code().map_or_else(|| error.to_string(), |it| it.to_string());
        lock(&self.consumer.context().last_error).clone().unwrap_or_else(code)
    }

    /// Forgets the last error, once the brokers answer again.
    pub fn clear_error(&self) {
        lock(&self.consumer.context().last_error).take();
    }

    /// The topic's partitions, and whether each has a leader.
    pub fn partitions(&self, timeout: Duration) -> KafkaResult<BTreeMap<i32, bool>> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), timeout)?;
        let code = match metadata.topics().first().map(|it| (it.error(), it.partitions())) {
            Some((Some(code), _)) => code.into(),
            Some((None, all @ [_, ..])) => {
                return Ok(all.iter().map(|it| (it.id(), it.leader() >= 0)).collect());
            }
            _ => RDKafkaErrorCode::LeaderNotAvailable,
        };
        Err(ClientError::MetadataFetch(code))
    }

    /// Looks up [`Offset::Beginning`], [`Offset::End`] or a time in milliseconds, with one request
    /// to each leader. The end is where the first open transaction begins. A partition with no
    /// record from that time on is left out.
    pub fn offsets(
        &self,
        partitions: &[i32],
        wanted: Offset,
        timeout: Duration,
    ) -> KafkaResult<BTreeMap<i32, i64>> {
        let asked = self.list(partitions.iter().map(|partition| (*partition, wanted)))?;
        let found = self.consumer.offsets_for_times(asked, timeout)?;
        found.elements().iter().try_for_each(|it| it.error())?;
        Ok(offsets_in(&found))
    }

    /// The offset after the last record or transaction marker that was polled from each partition.
    pub fn polled_offsets(&self) -> KafkaResult<BTreeMap<i32, i64>> {
        self.consumer.position().map(|list| offsets_in(&list))
    }

    pub fn list(
        &self,
        offsets: impl IntoIterator<Item = (i32, Offset)>,
    ) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            list.add_partition(&self.topic, partition).set_offset(offset)?;
        }
        Ok(list)
    }
}

fn offsets_in(list: &TopicPartitionList) -> BTreeMap<i32, i64> {
    let all = list.elements().into_iter().map(|it| (it.partition(), it.offset()));
    all.filter_map(|(partition, offset)| Some((partition, offset.to_raw().filter(|it| *it >= 0)?)))
        .collect()
}
