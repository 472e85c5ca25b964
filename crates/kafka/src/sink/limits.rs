//! Which records a topic takes. One that it refused after it was sealed would block every later run.

use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};

use super::NewRecord;
use super::connection::{Closing, Log, TIMEOUT};
use crate::{Kafka, KafkaError};

/// librdkafka's default, which is a little below that of Kafka's topics.
const USUAL_SIZE: usize = 1_000_000;

#[derive(Clone)]
pub(super) struct Limits {
    topic: String,
    pub largest: usize,
    needs_keys: bool,
}

impl Limits {
    /// What holds if the brokers do not tell.
    pub fn assumed(kafka: &Kafka) -> Self {
        let largest = own_limit(kafka).unwrap_or(USUAL_SIZE);
        Self { topic: kafka.topic.clone(), largest, needs_keys: false }
    }

    /// Asks for the topic's settings, and blocks. A user who may write need not be allowed to.
    pub fn ask(kafka: &Kafka, admin: Closing<AdminClient<Log>>) -> KafkaResult<Self> {
        // Any broker can answer. librdkafka would wait for the controller, which a mock lacks.
        let metadata = admin.inner().fetch_metadata(Some(&kafka.topic), TIMEOUT)?;
        let broker = metadata.brokers().first().map(|it| it.id());
        let (topic, mut limits) = (ResourceSpecifier::Topic(&kafka.topic), Self::assumed(kafka));
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT)).broker_id(broker);
        let answer = match futures::executor::block_on(admin.describe_configs([&topic], &options)) {
            Err(rdkafka::error::KafkaError::AdminOp(Code::UnsupportedFeature)) => Vec::new(),
            answer => answer?,
        };
        let setting = |name| answer.first()?.as_ref().ok()?.get(name)?.value.as_deref();
        if let Some(largest) = setting("max.message.bytes").and_then(|it| it.parse::<usize>().ok())
        {
            // librdkafka can send no more.
            limits.largest = largest.min(own_limit(kafka).unwrap_or(1_000_000_000));
        }
        limits.needs_keys = setting("cleanup.policy").is_some_and(|it| it.contains("compact"));
        Ok(limits)
    }

    pub fn check(&self, record: &NewRecord) -> Result<(), KafkaError> {
        let (size, largest) = (record.size(), self.largest);
        if size > largest {
            return Err(KafkaError::TooLarge { topic: self.topic.clone(), size, largest });
        }
        if self.needs_keys && record.key.is_none() {
            return Err(KafkaError::NoKey { topic: self.topic.clone() });
        }
        Ok(())
    }
}

fn own_limit(kafka: &Kafka) -> Option<usize> {
    kafka.options.0.get("message.max.bytes")?.parse().ok()
}
