//! Fault injection and end-to-end tests, in one binary because each one is slow to link.

mod batches;
mod catalog;
mod choosing;
mod command;
mod compact;
mod conformance;
mod curate;
mod damage;
mod defaults;
mod download;
mod engines;
mod erase;
mod expire;
mod export;
mod faults;
mod folder_sink;
#[cfg(feature = "image")]
mod images;
mod import;
mod inspect;
#[cfg(feature = "kafka")]
mod kafka;
mod limits;
mod lists;
mod long_runs;
mod lookup_join;
mod lookup_refresh;
mod lookup_resolve;
mod lookup_support;
mod lookup_table_source;
mod monitor;
mod new_columns;
mod partitions;
mod pauses;
mod pipelines;
mod plain_tables;
mod pypaimon;
mod recovery;
#[allow(deprecated)]
mod released;
mod report;
mod retry;
mod runtimes;
mod s3;
mod scan;
mod shard_memory;
mod shard_model;
mod shards;
mod sink;
mod state;
mod support;
mod table_options;
mod transform;
mod upkeep;
mod upkeep_model;
mod web;
