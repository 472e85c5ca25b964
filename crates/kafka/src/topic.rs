//! Which topic to read or write, and how.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;

use crate::avro::{Decoder, framed};
use crate::options::Options;
use crate::setting::OPTION;
use crate::{Decoded, KafkaError, KafkaSource, Record, SchemaRegistry};

/// Where a new job begins to read. A job that resumes goes on from its checkpoint, and reads a
/// partition that was added later from its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record that Kafka still holds.
    #[default]
    Earliest,
    /// After the newest record.
    Latest,
    /// At each partition's first record from this time on, or else at its end.
    At(SystemTime),
}

/// A topic and the way to reach it. The [crate's example](crate) uses one.
///
/// Its `Debug` output shows no option's value.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kafka {
    pub(crate) brokers: String,
    pub(crate) topic: String,
    pub(crate) options: Options,
    pub(crate) start: Start,
    pub(crate) shard: (usize, usize),
    pub(crate) until_end: bool,
    pub(crate) skip_deleted: bool,
    pub(crate) discovery_interval: Duration,
    pub(crate) start_timeout: Duration,
}

impl Kafka {
    /// Names `topic`. `brokers` is `HOST:PORT`, or several with commas between them.
    pub fn new(brokers: impl Into<String>, topic: impl Into<String>) -> Self {
        Self {
            brokers: brokers.into(),
            topic: topic.into(),
            options: Options::default(),
            start: Start::default(),
            shard: (0, 1),
            until_end: false,
            skip_deleted: false,
            discovery_interval: Duration::from_secs(10),
            start_timeout: Duration::from_secs(30),
        }
    }

    /// Names the topic at `kafka://HOST:PORT/TOPIC`.
    ///
    /// ```
    /// let kafka = blobflow_kafka::Kafka::from_url("kafka://one:9092,two:9092/uploads")?;
    /// assert_eq!(kafka.topic(), "uploads");
    /// # Ok::<(), blobflow_kafka::KafkaError>(())
    /// ```
    pub fn from_url(url: &str) -> Result<Self, KafkaError> {
        let parts = url.strip_prefix("kafka://").and_then(|rest| rest.split_once('/'));
        let (brokers, topic) = parts.unwrap_or_default();
        let kafka = Self::new(brokers, topic.trim_end_matches('/'));
        kafka.check_address().map(|()| kafka)
    }

    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Sets a property of librdkafka, such as `security.protocol` or `sasl.password`.
    ///
    /// Offsets are also committed to the group `group.id`, which is `blobflow-TOPIC` by default.
    /// The properties on which exactly-once reading rests, such as `isolation.level`, are refused.
    pub fn option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.0.insert(key.into(), value.into());
        self
    }

    /// Where a new job begins. The default is [`Start::Earliest`].
    pub fn start(mut self, start: Start) -> Self {
        self.start = start;
        self
    }

    /// Reads only share `index` (from 0) of `count`: the partitions whose number leaves that
    /// remainder. Each share is a job with a name and state of its own, which refuses another share
    /// later. A new job has no state to tell by, so into a table also set `BlobSink::one_of_shards`.
    ///
    /// ```
    /// let second_of_four = blobflow_kafka::Kafka::new("localhost:9092", "uploads").shard(1, 4);
    /// ```
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.shard = (index, count);
        self
    }

    /// Ends at the offsets that are the topic's end when this run starts. The next run goes on from
    /// there. By default the source never ends.
    pub fn until_end(mut self, ends: bool) -> Self {
        self.until_end = ends;
        self
    }

    /// Goes on with a warning when retention has deleted records that the job had not read. By
    /// default that fails the job.
    pub fn skip_deleted(mut self, skips: bool) -> Self {
        self.skip_deleted = skips;
        self
    }

    /// How often to look for new partitions. The default is 10 s.
    pub fn discover_every(mut self, interval: Duration) -> Self {
        self.discovery_interval = interval;
        self
    }

    /// How long a new job tries to reach the topic before it fails. The default is 30 s. A job that
    /// has reached it once, or has a checkpoint, waits out any outage.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.start_timeout = timeout;
        self
    }

    /// Makes one task's source of raw records.
    pub fn records(&self) -> KafkaSource<Record> {
        KafkaSource::new(self.clone(), |_| Ok(Box::new(|records, _| Ok(records))))
    }

    /// Makes one task's source of Avro records, as a type of yours. It passes over tombstones, and
    /// any other record that gives no `T` fails the job.
    ///
    /// A record is read with the schema that wrote it, and its fields are matched by name, as those
    /// of JSON are. So a field that only some versions have is an `Option`, or has a default.
    ///
    /// ```no_run
    /// use blobflow_kafka::{Kafka, SchemaRegistry};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Upload {
    ///     url: String,
    ///     width: Option<u32>,
    /// }
    ///
    /// # fn add(job: &blobflow_runtime::Job) {
    /// let kafka = Kafka::new("localhost:9092", "uploads");
    /// let registry = SchemaRegistry::new("http://localhost:8081");
    /// let uploads = job.parallel_source("uploads", 2, || kafka.avro::<Upload>(&registry));
    /// # }
    /// ```
    pub fn avro<T>(&self, registry: &SchemaRegistry) -> KafkaSource<Decoded<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let (registry, topic) = (registry.clone(), self.topic.clone());
        KafkaSource::new(self.clone(), move |context| {
            let (mut avro, topic) = (Decoder::for_task(&registry, &topic, context)?, topic.clone());
            let parse = |json: &[u8]| {
                serde_json::from_slice(json)
                    .map_err(|cause| format!("it is no `{}`: {cause}", std::any::type_name::<T>()))
            };
            Ok(Box::new(move |records, _| {
                let mut items = Vec::with_capacity(records.len());
                for Record { partition, offset, timestamp, value, .. } in records {
                    let Some(value) = value else { continue };
                    let item = match avro.decode(&value)? {
                        Some(json) => json.and_then(|json| parse(json.as_bytes())),
                        None => parse(framed(&value).map_or(&value, |it| it.1)),
                    };
                    let value = item.map_err(|problem| KafkaError::Undecodable {
                        topic: topic.clone(),
                        partition,
                        offset,
                        problem,
                    })?;
                    items.push(Decoded { partition, offset, timestamp, value });
                }
                Ok(items)
            }))
        })
    }

    /// The message repeats nothing of the address, in which a user may have put a password.
    pub(crate) fn check_address(&self) -> Result<(), KafkaError> {
        let is_made_of = |text: &str, signs: &str| {
            !text.is_empty()
                && text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
        };
        if is_made_of(&self.brokers, ".-_:,[]%/ ") && is_made_of(&self.topic, ".-_") {
            return Ok(());
        }
        Err(KafkaError::setting(format!(
            "name a topic as kafka://HOST:PORT/TOPIC, in ASCII letters, digits, `.`, `-` and `_`; \
             credentials and other settings go in {OPTION}"
        )))
    }
}
