//! The flags that shape samples and shards, for `download` and `export`.

use std::num::NonZeroU64;
use std::path::Path;

use blobflow::export::{OutputFormat, ShardSink};
use blobflow::storage::Storage;
use bytesize::ByteSize;
use clap::ValueEnum;

use crate::cli::{Exit, Given};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum FormatFlag {
    /// KEY.jpg and KEY.json for each row, and a metadata.jsonl
    Files,
    /// The same files in shard-000000.tar, shard-000001.tar and so on
    Webdataset,
    /// shard-000000.parquet and so on, with the bytes in a column
    Parquet,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Samples")]
pub(crate) struct SampleFlags {
    /// Name each row's files after this column, which must be unique [default: the row's number]
    #[arg(long, value_name = "COLUMN")]
    pub key: Option<String>,
    /// Also write this column as KEY.txt
    #[arg(long, value_name = "COLUMN")]
    pub caption: Option<String>,
    /// Give every BLOB this extension [default: from its first bytes, else from its URL]
    #[arg(long, value_name = "EXT")]
    pub extension: Option<String>,
    /// End a shard at this many samples. Plain files then get a folder for each [default: 10000]
    #[arg(long, value_name = "N")]
    shard_samples: Option<NonZeroU64>,
    /// End a shard once it has this size. Plain files then get a folder for each [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    shard_size: Option<ByteSize>,
}

impl SampleFlags {
    pub(crate) fn output_format(&self, format: FormatFlag) -> OutputFormat {
        let is_bounded = self.shard_samples.is_some() || self.shard_size.is_some();
        match format {
            FormatFlag::Webdataset => OutputFormat::WebDataset,
            FormatFlag::Parquet => OutputFormat::Parquet,
            FormatFlag::Files if is_bounded => OutputFormat::Folders,
            FormatFlag::Files => OutputFormat::Files,
        }
    }

    pub(crate) fn sink(
        &self,
        output: &Path,
        format: Option<OutputFormat>,
        storage: &Storage,
    ) -> Result<ShardSink, Exit> {
        let sink = ShardSink::with_storage(output, storage).map_err(Exit::usage)?;
        Ok(sink
            .given(format, ShardSink::format)
            .given(self.shard_samples.map(NonZeroU64::get), ShardSink::shard_samples)
            .given(self.shard_size.map(|size| size.0), ShardSink::shard_size))
    }
}
