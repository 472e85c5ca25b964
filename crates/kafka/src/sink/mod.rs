//! Writes a topic exactly once.
//!
//! librdkafka cannot resume a transaction after a crash. So a writer seals its records into the
//! checkpoint, and the commit sends them in one transaction, together with a [`marker`] of the epoch.

mod connection;
mod limits;
mod marker;
mod publisher;
mod record;
mod writer;

use std::sync::Arc;

use blobflow_runtime::{Recovery, Saved, Sink, Snapshot, TaskContext, TaskError, async_trait};
use serde::Serialize;

use self::publisher::Publisher;
pub use self::record::NewRecord;
use self::writer::KafkaWriter;
use crate::{Kafka, KafkaError};

type Encode<T> = Arc<dyn Fn(T) -> Result<NewRecord, KafkaError> + Send + Sync>;

/// Writes a topic exactly once, for consumers with `isolation.level=read_committed`.
///
/// ```no_run
/// use blobflow_kafka::{Kafka, KafkaSink};
///
/// #[derive(serde::Serialize)]
/// struct Count {
///     word: String,
///     count: u64,
/// }
///
/// # fn add(counts: blobflow_runtime::Stream<Count>) {
/// let topic = Kafka::new("localhost:9092", "counts");
/// counts.sink("out", KafkaSink::json(topic).key(|it: &Count| it.word.clone()));
/// # }
/// ```
///
/// Records wait in the checkpoint, and become visible when it is committed. Those that one task
/// writes to one partition keep their order. The topic must exist. A record that it could never
/// take fails the job before it reaches a checkpoint.
///
/// The transactional id is `blobflow.SINK.JOB.TOPIC`, unless the option `transactional.id` gives
/// another. A consumer group of that name holds the last epoch that was committed. The sink refuses
/// a job whose state is older than that, or is not the state that wrote it.
///
/// It adds the counters `NODE.committed.records`, and `NODE.errors` of the brokers' errors that
/// were waited out.
#[must_use]
pub struct KafkaSink<T> {
    kafka: Kafka,
    encode: Encode<T>,
    memory: usize,
    resend_in_doubt: bool,
    publisher: Option<Publisher>,
}

impl<T: Send + 'static> KafkaSink<T> {
    /// Writes [`NewRecord`]s, strings or bytes to the topic of `kafka`. Of its settings, the
    /// options and [`Kafka::start_timeout`] apply.
    pub fn new(kafka: Kafka) -> Self
    where
        T: Into<NewRecord>,
    {
        Self::of(kafka, Arc::new(|item| Ok(item.into())))
    }

    /// Writes each item as a JSON value.
    pub fn json(kafka: Kafka) -> Self
    where
        T: Serialize,
    {
        Self::of(kafka, Arc::new(|item| NewRecord::json(&item)))
    }

    fn of(kafka: Kafka, encode: Encode<T>) -> Self {
        Self { kafka, encode, memory: 32 << 20, resend_in_doubt: false, publisher: None }
    }

    /// Gives each record a key, which picks its partition as Java's producer does.
    pub fn key<K: Into<Vec<u8>>>(self, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        let encode = self.encode;
        let encode = Arc::new(move |item| {
            let key = key(&item);
            Ok(encode(item)?.key(key))
        });
        Self { encode, ..self }
    }

    /// Adds a header to each record.
    pub fn header<V: Into<Vec<u8>>>(
        self,
        name: impl Into<String>,
        value: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Self {
        let (encode, name) = (self.encode, name.into());
        let encode = Arc::new(move |item| {
            let value = value(&item);
            Ok(encode(item)?.header(&name, value))
        });
        Self { encode, ..self }
    }

    /// How many bytes of records all tasks together hold for the next checkpoint. At half of it
    /// they ask for one, and at all of it they pause their input. The default is 32 MiB. A
    /// checkpoint that is being committed holds a few copies of its own records besides.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// Sends the last checkpoint's records if Kafka cannot tell whether it has them, which may
    /// repeat them. By default that fails the job. It happens to a job that died during a commit and
    /// then stayed down until its group's offsets expired, after 7 days by Kafka's default.
    pub fn resend_in_doubt(mut self, resends: bool) -> Self {
        self.resend_in_doubt = resends;
        self
    }

    /// Runs `work` on a thread that may block.
    async fn with_publisher<R: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Publisher) -> Result<R, TaskError> + Send + 'static,
    ) -> Result<R, TaskError> {
        // It is gone only if an earlier call of this attempt was cancelled.
        let mut publisher = self.publisher.take().ok_or(TaskError::Cancelled)?;
        let context = publisher.context().clone();
        let (result, publisher) = context.blocking(|| (work(&mut publisher), publisher)).await?;
        self.publisher = Some(publisher);
        result
    }
}

#[async_trait]
impl<T: Send + 'static> Sink for KafkaSink<T> {
    type Writer = KafkaWriter<T>;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        let mut publisher = Publisher::new(&self.kafka, recovery, self.resend_in_doubt);
        publisher.is_new = recovery.saved().all::<()>()?.is_empty();
        self.publisher = Some(publisher);
        self.with_publisher(Publisher::open).await
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        _: &Saved,
    ) -> Result<Self::Writer, TaskError> {
        let limits = self.with_publisher(Publisher::claim).await?;
        let memory = self.memory / context.parallelism();
        Ok(KafkaWriter::new(self.encode.clone(), limits, memory, context.clone()))
    }

    /// Only marks that the sink has run, so that later runs wait out an outage.
    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&())?)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Vec<NewRecord>>) -> Result<(), TaskError> {
        self.with_publisher(move |publisher| publisher.commit(epoch, &sealed)).await
    }
}
