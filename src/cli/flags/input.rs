//! The flags that say which lists to read, and how.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blobflow::source::{Files, Format, RowFilter};

use crate::cli::{Exit, Given};

const CHOOSING: &str = "Choosing rows and columns";
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

// The lists, and how their text is read.
#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub(crate) struct ListFlags {
    /// List files, folders, quoted globs, the same as s3:// URLs, lists at https:// URLs, or - for standard input
    #[arg(required = true, value_name = "INPUT", help_heading = "Arguments")]
    inputs: Vec<PathBuf>,
    /// Column names for a file without a header, or further keys of JSON records
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    columns: Vec<String>,
    /// txt, csv, tsv, json, jsonl, parquet, webdataset, or files to store the files themselves [default: from the file's name]
    #[arg(long)]
    format: Option<Format>,
    /// Whether quotes enclose cells in TSV [default: where pandas or Excel wrote them]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    tsv_quotes: Option<bool>,
    /// In a quoted cell, this character escapes a quote. Spark writes '\'
    #[arg(long, value_name = "CHAR")]
    escape: Option<char>,
    /// Set unreadable records aside in this file instead of failing
    #[arg(long, value_name = "FILE")]
    bad_records: Option<PathBuf>,
}

// Those, and which of their rows a job takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub(crate) struct InputFlags {
    #[command(flatten)]
    list: ListFlags,
    /// Keep running, and pick up lists as they appear
    #[arg(long)]
    pub follow: bool,
    /// Take share K (from 0) of the input, as one of N processes
    #[arg(long, value_name = "K/N", value_parser = parse_shard)]
    pub shard: Option<(usize, usize)>,
    /// Give all of a host's rows to one shard, so that its limits hold over all shards
    #[arg(long, requires = "shard")]
    pub shard_by_host: bool,

    /// Keep only these columns, and those of the URLs
    #[arg(long, value_delimiter = ',', value_name = "A,B", help_heading = CHOOSING)]
    select: Vec<String>,
    /// Keep the rows that match a SQL condition, such as "width >= 256 AND lang = 'en'"
    #[arg(long = "where", value_name = "EXPR", help_heading = CHOOSING)]
    filter: Option<RowFilter>,
    /// Keep the first row of each value in this column
    #[arg(long, value_name = "COLUMN", help_heading = CHOOSING)]
    distinct: Option<String>,
    /// Leave out the values of this column that are stored already
    #[arg(long, value_name = "COLUMN", help_heading = CHOOSING)]
    skip_existing: Option<String>,
    /// End after this many rows, over all runs and shards. A higher limit goes on from there
    #[arg(long, value_name = "N", help_heading = CHOOSING)]
    limit: Option<u64>,
}

impl ListFlags {
    pub(crate) fn files(&self) -> Files {
        let columns = (!self.columns.is_empty()).then(|| self.columns.iter().map(|it| it.trim()));
        Files::new(&self.inputs[0])
            .given(&self.inputs[1..], Files::and)
            .given(self.tsv_quotes, Files::tsv_quotes)
            .given(columns, Files::columns)
            .given(self.format, Files::format)
            .given(self.escape, Files::escape)
            .given(&self.bad_records, Files::bad_records)
    }
}

impl InputFlags {
    pub(crate) fn files(&self) -> Files {
        (self.list.files())
            .select(self.select.iter().filter(|it| !it.trim().is_empty()))
            .given(self.filter.iter().cloned(), Files::filter)
            .given(&self.distinct, Files::distinct)
            .given(&self.skip_existing, Files::skip_existing)
            .given(self.limit, Files::limit)
            .given(self.follow.then_some(FOLLOW_INTERVAL), Files::follow)
            .given(self.shard, |files, (index, count)| files.shard(index, count))
    }

    /// The input's URL, if it is a Kafka topic.
    pub(crate) fn topic(&self) -> Result<Option<&str>, Exit> {
        let mut urls = self.list.inputs.iter().filter_map(|input| input.to_str());
        let Some(url) = urls.find(|input| input.starts_with("kafka:")) else { return Ok(None) };
        let for_lists = [
            ("the other inputs", self.list.inputs.len() > 1),
            ("--format", self.list.format.is_some()),
            ("--tsv-quotes", self.list.tsv_quotes.is_some()),
            ("--escape", self.list.escape.is_some()),
            ("--shard-by-host", self.shard_by_host),
            ("--distinct", self.distinct.is_some()),
            ("--skip-existing", self.skip_existing.is_some()),
            ("--limit", self.limit.is_some()),
        ];
        match for_lists.into_iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) => {
                Err(Exit::usage(format!("a Kafka topic cannot be read with {flag}")))
            }
            None => Ok(Some(url)),
        }
    }

    #[cfg(feature = "kafka")]
    pub(crate) fn rows(&self, kafka: blobflow::kafka::Kafka) -> blobflow::kafka::KafkaRows {
        use blobflow::kafka::KafkaRows;

        let names = |all: &[String]| -> Vec<String> {
            all.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
        };
        let rows =
            KafkaRows::new(kafka).columns(names(&self.list.columns)).select(names(&self.select));
        let rows = rows.given(self.filter.iter().cloned(), KafkaRows::filter);
        rows.given(&self.list.bad_records, KafkaRows::bad_records)
    }

    /// The part of `--memory` that is for [`Files::memory`], and not for fetched bodies.
    pub(crate) fn value_memory(&self, total: u64) -> u64 {
        if self.distinct.is_some() || self.skip_existing.is_some() { total / 4 } else { 0 }
    }

    /// Derives a job name from the input paths, whatever their order and the working directory.
    pub(crate) fn job_name(&self) -> String {
        let inputs: BTreeSet<_> = self.list.inputs.iter().map(|input| resolved(input)).collect();
        let paths: Vec<_> = inputs.iter().map(|path| path.as_os_str().as_bytes()).collect();
        let hash = xxhash_rust::xxh3::xxh3_64(&paths.join(&0));
        let first = inputs.first().and_then(|path| path.file_name()).unwrap_or_default();
        let first = first.to_string_lossy();
        // The query of a web address may hold a secret.
        let is_web = paths.first().is_some_and(|path| path.starts_with(b"http"));
        let plain =
            if is_web { "" } else { &first }.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
        format!("{:.24}-{hash:016x}", plain.trim_matches('-')).trim_start_matches('-').to_owned()
    }
}

/// Resolves the part of the path that exists, which leaves a glob's pattern as it is.
pub(crate) fn resolved(input: &Path) -> PathBuf {
    if let Some(url) = input.to_str().filter(|text| text.contains("://")) {
        return url.trim_end_matches('/').into();
    }
    let path = std::path::absolute(input).unwrap_or_else(|_| input.to_owned());
    let resolve = |start: &Path| {
        let rest = path.strip_prefix(start).ok()?.components();
        Some(start.canonicalize().ok()?.components().chain(rest).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or(path.clone())
}

pub(crate) fn parse_shard(text: &str) -> Result<(usize, usize), String> {
    let numbers = text.split_once('/').and_then(|(k, n)| k.parse().ok().zip(n.parse().ok()));
    let refusal = || "use K/N with K from 0 to N - 1, such as 0/4".to_owned();
    numbers.filter(|(index, count)| index < count).ok_or_else(refusal)
}
