//! How samples lie in a folder: the names of its files, a shard's draft, and each format's writer.
//!
//! A new format gets a file here, a variant of `OutputFormat`, and an arm in `sink/publish.rs`.

pub(crate) mod contents;
pub(crate) mod draft;
pub(crate) mod floats;
pub mod layout;
pub(crate) mod metadata;
pub(crate) mod parquet_copy;
mod parquet_page;
pub(crate) mod parquet_reader;
pub(crate) mod parquet_shard;
pub(crate) mod tar_draft;
pub mod withdrawal;
