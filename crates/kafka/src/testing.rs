//! A Kafka cluster inside the process, for tests and examples.

pub use rdkafka;

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};

use crate::Kafka;

/// One topic on librdkafka's mock cluster, which has one broker and listens on loopback. Each
/// partition keeps only its last 5 MiB.
///
/// ```
/// use blobflow_kafka::testing::MockTopic;
///
/// let topic = MockTopic::start("uploads", 2)?;
/// topic.append(1, ["http://example.com/a.jpg"])?;
/// let source = topic.kafka().until_end(true).records();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct MockTopic {
    name: String,
    producer: BaseProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl MockTopic {
    /// Starts a cluster with this topic.
    pub fn start(name: &str, partitions: i32) -> KafkaResult<Self> {
        let cluster = MockCluster::new(1)?;
        cluster.create_topic(name, partitions, 1)?;
        let producer = config(&cluster).create()?;
        Ok(Self { name: name.to_owned(), producer, cluster })
    }

    /// The settings that read the topic.
    pub fn kafka(&self) -> Kafka {
        // The mock gives its transaction markers no checksum.
        Kafka::new(self.cluster.bootstrap_servers(), &self.name).option("check.crcs", "false")
    }

    /// Appends records with these values, and blocks until the broker has them.
    pub fn append(
        &self,
        partition: i32,
        values: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> KafkaResult<()> {
        for value in values {
            let record = BaseRecord::<(), _>::to(&self.name).partition(partition);
            let mut record = record.payload(value.as_ref());
            while let Err((error, unsent)) = self.producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    return Err(error);
                }
                self.flush()?;
                record = unsent;
            }
        }
        self.flush()
    }

    /// The cluster, to inject faults.
    pub fn cluster(&self) -> &MockCluster<'static, DefaultProducerContext> {
        &self.cluster
    }

    /// The properties with which a producer or consumer of your own reaches the cluster.
    pub fn config(&self) -> ClientConfig {
        config(&self.cluster)
    }

    fn flush(&self) -> KafkaResult<()> {
        self.producer.flush(Duration::from_secs(60))
    }
}

fn config(cluster: &MockCluster<DefaultProducerContext>) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", cluster.bootstrap_servers())
        .set("enable.metrics.push", "false");
    config
}
