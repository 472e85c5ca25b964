//! Reads and writes Kafka topics exactly once, with the offsets in the job's checkpoint.
//!
//! [`Kafka`] names the topic and gives its raw [`Record`]s. [`KafkaRows`] decodes JSON, Avro and
//! bare URLs into Arrow batches. Both make a [`KafkaSource`] for each task of a parallel source.
//! [`KafkaSink`] writes a stream to a topic.
//!
//! ```no_run
//! # #[cfg(feature = "kafka")] {
//! use blobflow_kafka::{Kafka, Start};
//! use blobflow_runtime::Job;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let kafka = Kafka::new("localhost:9092", "uploads").start(Start::Latest);
//! let job = Job::builder("state").build();
//! job.parallel_source("uploads", 4, || kafka.records())
//!     .for_each(|record| println!("{}:{}", record.partition, record.offset));
//! job.start().await?.wait().await?;
//! # Ok(()) }}
//! ```

#![cfg(feature = "kafka")]

mod avro;
mod client;
mod error;
mod group;
mod options;
mod outage;
mod position;
mod reader;
mod record;
mod rows;
#[doc(hidden)]
pub mod setting;
mod shard;
mod sink;
mod source;
#[cfg(feature = "testing")]
pub mod testing;
mod topic;

pub use avro::SchemaRegistry;
pub use blobflow_lists::MessageError;
pub use error::KafkaError;
pub use position::PartitionPosition;
pub use record::{Decoded, Record};
pub use rows::KafkaRows;
pub use sink::{KafkaSink, NewRecord};
pub use source::KafkaSource;
pub use topic::{Kafka, Start};
