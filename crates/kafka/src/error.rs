//! Why a topic cannot be read or written.

use blobflow_lists::MessageError;
use blobflow_runtime::job_setting::JOB_NAME;

use crate::setting::{OPTION, REGISTRY, REGISTRY_AUTH, SHARD, SKIP_DELETED};

/// Why a topic cannot be read or written. Each message names the way forward, and none holds a secret.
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
    /// The job's state belongs to another share of the partitions.
    #[error(
        "this job has read the topic as shard {was}, and as {now} it would lose and repeat records; \
         set {SHARD} to {was}, or give every shard another {JOB_NAME} to read the topic afresh"
    )]
    #[non_exhaustive]
    Resharded { was: String, now: String },
    /// The schema registry is down for a new job, or is not the topic's.
    #[error(
        "cannot use the schema registry at {url}: {cause}; check it, and its URL in {REGISTRY}"
    )]
    #[non_exhaustive]
    Registry { url: String, cause: String },
    /// The schema registry refuses the credentials.
    #[error(
        "the schema registry at {url} answers {status}; check the credentials in {REGISTRY_AUTH}, \
         and their access to the topic's subjects"
    )]
    #[non_exhaustive]
    RegistryDenied { url: String, status: u16 },
    /// A record of [`Kafka::avro`](crate::Kafka::avro) does not give its type.
    #[error(
        "{topic}, partition {partition}, offset {offset}: {problem}. Make the type fit, or read the \
         topic with `KafkaRows`, which can set such records aside"
    )]
    #[non_exhaustive]
    Undecodable { topic: String, partition: i32, offset: i64, problem: String },
    /// An item for the sink has no JSON form.
    #[error("a record cannot be written as JSON: {cause}; change its type, or make a `NewRecord`")]
    #[non_exhaustive]
    NotJson { cause: String },
    /// A record for the sink is larger than the topic allows. No checkpoint holds it.
    #[error(
        "a record of {size} bytes is over the limit of {largest} for {topic}; shrink or drop such \
         records, or raise the topic's max.message.bytes. If the sink may not read that setting, \
         give it as message.max.bytes in {OPTION}"
    )]
    #[non_exhaustive]
    TooLarge { topic: String, size: usize, largest: usize },
    /// A record for a compacted topic has no key. No checkpoint holds it.
    #[error("{topic} is compacted, and takes no record without a key; set `KafkaSink::key`")]
    #[non_exhaustive]
    NoKey { topic: String },
    /// The brokers refuse the sink's transaction, and waiting would not help.
    #[error(
        "Kafka refuses a transaction on {topic}: {cause}. Check the topic's settings, and that the \
         user may write to it and use the transactional id and the group {id}. Then run the job \
         again, which loses nothing"
    )]
    #[non_exhaustive]
    Refused { topic: String, id: String, cause: String },
    /// Another producer has taken the sink's transactional id.
    #[error(
        "another run writes to {topic} as {id}, so this one ends; let that one go on. If there is \
         none, raise transaction.timeout.ms in {OPTION} and run the job again"
    )]
    #[non_exhaustive]
    Fenced { topic: String, id: String },
    /// The topic holds records of a later checkpoint than the job's state has.
    #[error(
        "{topic} holds this job's records up to checkpoint {epoch}, but its state ends at {state}, \
         so it would repeat them; restore the newest state, write to another topic, or start a new \
         job under another {JOB_NAME}"
    )]
    #[non_exhaustive]
    Ahead { topic: String, epoch: u64, state: u64 },
    /// A job of this name has written to the topic from other state.
    #[error(
        "a job of this name has written to {topic} from other state, as the group {group} shows; \
         restore that state, or set another {JOB_NAME} to write all records again"
    )]
    #[non_exhaustive]
    LostState { topic: String, group: String },
    /// Kafka no longer knows whether the last checkpoint's records were committed.
    #[error(
        "cannot tell whether {topic} holds the records of checkpoint {epoch}, because the offset of \
         the group {group} has expired or was removed; to send them, and perhaps repeat them, set \
         `KafkaSink::resend_in_doubt`"
    )]
    #[non_exhaustive]
    InDoubt { topic: String, group: String, epoch: u64 },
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
