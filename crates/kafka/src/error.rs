//! Why a topic cannot be read.

use blobflow_lists::MessageError;
use blobflow_runtime::job_setting::JOB_NAME;

use crate::setting::{OPTION, SKIP_DELETED};

/// Why a topic cannot be read. Each message names the way forward, and none holds a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum KafkaError {
    /// A setting makes no sense.
    #[error("{problem}")]
    #[non_exhaustive]
    Setting { problem: String },
    /// No broker answered a new job. A job that has a checkpoint waits instead.
    #[error(
        "cannot reach Kafka at {brokers}: {cause}; check the address, and whether it needs TLS or \
         SASL in {OPTION}"
    )]
    #[non_exhaustive]
    Unreachable { brokers: String, cause: String },
    /// The brokers do not know a new job's topic.
    #[error("Kafka at {brokers} has no topic {topic}; check its name, or create it")]
    #[non_exhaustive]
    NoTopic { brokers: String, topic: String },
    /// The brokers refuse the credentials, or do not let them read the topic.
    #[error(
        "Kafka refuses to serve {topic}: {cause}; check the credentials in {OPTION}, and \
         their access to the topic"
    )]
    #[non_exhaustive]
    Denied { topic: String, cause: String },
    /// The client cannot unpack a batch of records.
    #[error(
        "cannot read {topic}: {cause}. If its records are compressed with zstd, build blobflow \
         with the feature `kafka-zstd`"
    )]
    #[non_exhaustive]
    Unreadable { topic: String, cause: String },
    /// A batch of records has a wrong checksum, or cannot be parsed.
    #[error(
        "Kafka sent a damaged batch of {topic}: {cause}. Run the job again. If the broker's copy is \
         damaged, let another replica lead, or delete the records up to the batch's end and set \
         {SKIP_DELETED}"
    )]
    #[non_exhaustive]
    Damaged { topic: String, cause: String },
    /// Retention has deleted records that the job had not read.
    #[error(
        "Kafka has deleted offsets {next} to {} of {topic}, partition {partition}, before this job \
         read them. To go on without them, set {SKIP_DELETED}",
        .earliest - 1
    )]
    #[non_exhaustive]
    Deleted { topic: String, partition: i32, next: i64, earliest: i64 },
    /// The partition no longer holds what the job has read from it.
    #[error(
        "{topic}, partition {partition}, is not the log that this job has read: {evidence}. The \
         topic was made again or truncated, or this is another cluster. To read it as a new topic, \
         set another {JOB_NAME}"
    )]
    #[non_exhaustive]
    Replaced { topic: String, partition: i32, evidence: String },
    /// Records cannot be turned into rows.
    #[error(transparent)]
    Rows(#[from] MessageError),
    /// The thread that reads could not start, or has panicked.
    #[error("the thread that reads Kafka failed: {0}")]
    Thread(#[from] std::io::Error),
}

impl KafkaError {
    pub(crate) fn setting(problem: impl Into<String>) -> Self {
        Self::Setting { problem: problem.into() }
    }
}
