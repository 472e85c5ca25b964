//! The clients behind one transactional producer. Every call blocks.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blobflow_runtime::{CancellationToken, TaskContext, TaskError, lock};
use rdkafka::ClientContext;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError as ClientError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer, ProducerContext};

use super::NewRecord;
use super::limits::Limits;
use super::marker::Marker;
use crate::options::Options;
use crate::{Kafka, KafkaError};

/// The longest that one question to the brokers takes, and so that a cancel waits.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// A step of a transaction is resumed this often, to look for a cancel.
const SLICE: Duration = Duration::from_secs(1);
/// After this long a step is given up, so that its cause is reported.
const LONGEST_STEP: Duration = Duration::from_secs(30);
/// What the producer copies of the records at a time.
const QUEUE_BYTES: usize = 16 << 20;

/// Why a step did not succeed.
pub(super) enum Setback {
    Client(ClientError),
    Fatal(TaskError),
}

impl From<ClientError> for Setback {
    fn from(error: ClientError) -> Self {
        Self::Client(error)
    }
}

impl From<KafkaError> for Setback {
    fn from(error: KafkaError) -> Self {
        Self::Fatal(error.into())
    }
}

/// Receives the messages of all of a connection's clients.
#[derive(Clone)]
pub(super) struct Log {
    options: Options,
    /// The last error of a connection to a broker, in librdkafka's words.
    pub last_error: Arc<Mutex<Option<(Code, String)>>>,
    undelivered: Arc<Mutex<Option<ClientError>>>,
}

impl Log {
    pub fn new(kafka: &Kafka) -> Self {
        let (last_error, undelivered) = Default::default();
        Self { options: kafka.options.clone(), last_error, undelivered }
    }
}

impl ClientContext for Log {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka {facility}: {}", self.options.redact(message));
    }

    fn error(&self, error: ClientError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code().filter(|it| *it != Code::AllBrokersDown) {
            *lock(&self.last_error) = Some((code, self.options.redact(reason)));
        }
    }
}

impl ConsumerContext for Log {}

impl ProducerContext for Log {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            lock(&self.undelivered).get_or_insert_with(|| error.clone());
        }
    }
}

/// A client that closes on a thread of its own, since that can take a while.
pub(super) struct Closing<T: Send + 'static>(Option<T>);

impl<T: Send> Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl<T: Send> Drop for Closing<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let _ = std::thread::Builder::new().name("kafka-close".to_owned()).spawn(|| drop(client));
    }
}

/// A producer that has fenced all earlier ones of its id, and has ended their transactions.
pub(super) struct Connection {
    producer: Closing<BaseProducer<Log>>,
    group: ConsumerGroupMetadata,
    topic: String,
    pub limits: Limits,
    /// What Kafka holds. Nobody else can change it without fencing this producer.
    pub marker: Option<Marker>,
}

impl Connection {
    /// `id` names the transactions and the group. `check` refuses a marker that is not this job's.
    pub fn open(
        kafka: &Kafka,
        id: &str,
        log: &Log,
        token: &CancellationToken,
        check: impl Fn(Option<&Marker>) -> Result<(), KafkaError>,
    ) -> Result<Self, Setback> {
        let consumer = |isolation| {
            let fixed = [("group.id", id), ("isolation.level", isolation)];
            client::<BaseConsumer<Log>>(kafka, log, &[], &fixed)
        };
        // The second waits for open transactions, and so cannot be asked before they are ended.
        let (hasty, exact) = (consumer("read_uncommitted")?, consumer("read_committed")?);
        let read = |consumer: &BaseConsumer<Log>| -> Result<_, Setback> {
            let metadata = consumer.fetch_metadata(Some(&kafka.topic), TIMEOUT);
            // Polling delivers the errors that name the cause.
            while metadata.is_err() && consumer.poll(Duration::from_millis(10)).is_some() {}
            if let Some(code) = metadata?.topics().first().and_then(|it| it.error()) {
                return Err(ClientError::MetadataFetch(code.into()).into());
            }
            let offsets = consumer.committed_offsets(Marker::place(&kafka.topic), TIMEOUT)?;
            let marker = Marker::from_offsets(&offsets)?;
            check(marker.as_ref())?;
            Ok(marker)
        };
        // A job that is refused here has not fenced the rightful one.
        read(&hasty)?;

        let limits = Limits::ask(kafka, client(kafka, log, &[], &[])?)?;
        let largest = limits.largest.max(1000).to_string();
        let queue = (QUEUE_BYTES.max(2 * limits.largest) >> 10).to_string();
        let defaults = [("partitioner", "murmur2_random"), ("queue.buffering.max.kbytes", &queue)];
        // The size also keeps batches within the topic's limit.
        let fixed = [("transactional.id", id), ("message.max.bytes", &largest)];
        let producer = client::<BaseProducer<Log>>(kafka, log, &defaults, &fixed)?;
        producer.client().fetch_metadata(Some(&kafka.topic), TIMEOUT)?;
        step(token, || producer.init_transactions(SLICE))?;

        let marker = read(&exact)?;
        let group = exact.group_metadata().ok_or(ClientError::Global(Code::UnknownGroup))?;
        Ok(Self { producer, group, topic: kafka.topic.clone(), limits, marker })
    }

    /// Commits `records` and `marker` together. After a setback the outcome is unknown, and only a
    /// new connection can tell it.
    pub fn publish(
        &mut self,
        records: &[Vec<NewRecord>],
        marker: Marker,
        context: &TaskContext,
    ) -> Result<(), Setback> {
        match self.transact(records, &marker, context) {
            Ok(()) => self.marker = Some(marker),
            Err(Setback::Client(error)) => return Err(self.first_error().unwrap_or(error).into()),
            Err(fatal) => return Err(fatal),
        }
        Ok(())
    }

    /// What has ended the transaction. Later errors say only that its records were purged.
    fn first_error(&self) -> Option<ClientError> {
        if let Some((code, _)) = self.producer.client().fatal_error() {
            return Some(ClientError::Global(code));
        }
        // Every call gives that error, and this one sends nothing.
        let error = self.producer.begin_transaction().err();
        error.filter(|it| matches!(it, ClientError::Transaction(it) if it.txn_requires_abort()))
    }

    fn transact(
        &self,
        records: &[Vec<NewRecord>],
        marker: &Marker,
        context: &TaskContext,
    ) -> Result<(), Setback> {
        let (producer, token) = (&*self.producer, context.token());
        let fail_point = |name| context.fail_point(name).map_err(|it| Setback::Fatal(it.into()));
        let wait = || {
            producer.poll(Duration::from_millis(2));
            lock(&producer.context().undelivered).clone().map_or(Ok(()), Err)?;
            unless_cancelled(token)
        };
        producer.begin_transaction()?;
        for record in records.iter().flatten() {
            let mut record = self.addressed(record);
            while let Err((error, unsent)) = producer.send(record) {
                if error.rdkafka_error_code() != Some(Code::QueueFull) {
                    return Err(error.into());
                }
                wait()?;
                record = unsent;
            }
        }
        // `message.timeout.ms` ends this in an outage.
        while producer.in_flight_count() > 0 {
            wait()?;
        }
        let offsets = marker.to_offsets(&self.topic)?;
        step(token, || producer.send_offsets_to_transaction(&offsets, &self.group, TIMEOUT))?;
        if !records.is_empty() {
            fail_point("kafka.before_commit")?;
        }
        step(token, || producer.commit_transaction(SLICE))
    }

    fn addressed<'a>(&'a self, record: &'a NewRecord) -> BaseRecord<'a, [u8], [u8]> {
        let headers = (!record.headers.is_empty()).then(|| {
            record.headers.iter().fold(OwnedHeaders::new(), |all, (key, value)| {
                all.insert(Header { key, value: value.as_deref() })
            })
        });
        let (key, payload) = (record.key.as_deref(), record.value.as_deref());
        BaseRecord { key, payload, headers, ..BaseRecord::to(&self.topic) }
    }
}

/// The user's options replace `defaults`, and `fixed` replaces those.
fn client<T: FromClientConfigAndContext<Log> + Send>(
    kafka: &Kafka,
    log: &Log,
    defaults: &[(&str, &str)],
    fixed: &[(&str, &str)],
) -> Result<Closing<T>, KafkaError> {
    let mut config = kafka.client_config(defaults)?;
    config.extend(fixed.iter().map(|it| (it.0.to_owned(), it.1.to_owned())));
    let client = config.create_with_context(log.clone());
    Ok(Closing(Some(client.map_err(|error| kafka.options.refusal(error))?)))
}

/// Repeats a call of the transactional API while librdkafka says that it can be resumed.
fn step(token: &CancellationToken, call: impl Fn() -> KafkaResult<()>) -> Result<(), Setback> {
    let started = Instant::now();
    loop {
        unless_cancelled(token)?;
        match call() {
            Err(ClientError::Transaction(error))
                if error.is_retriable() && started.elapsed() < LONGEST_STEP =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            result => return Ok(result?),
        }
    }
}

fn unless_cancelled(token: &CancellationToken) -> Result<(), Setback> {
    if token.is_cancelled() { Err(Setback::Fatal(TaskError::Cancelled)) } else { Ok(()) }
}
