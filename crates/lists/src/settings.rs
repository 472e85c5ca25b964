//! Which lists to read, and how.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;

use super::choice::Choice;
use super::host_shard::HostShard;
use super::list_file::ListFile;
use super::shard::Shard;
use super::sniffer::Sniffer;
use super::taken::{Dataset, Handover};
use super::writers::Writers;
use super::{Format, ListError};
use crate::setting::{BAD_RECORDS, ESCAPE, SKIP_EXISTING};
use blobflow_columns::column;
use blobflow_storage::{Storage, as_url};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub inputs: Vec<PathBuf>,
    pub columns: Vec<String>,
    pub required: Vec<String>,
    pub bad_records: Option<PathBuf>,
    pub format: Option<Format>,
    /// `None` judges each record by its looks.
    pub tsv_quotes: Option<bool>,
    pub escape: Option<char>,
    /// The schema of the table that the rows will be written to.
    pub target: Option<SchemaRef>,
    pub dataset: Option<Arc<dyn Dataset>>,
    pub skips_taken: bool,
    /// Whether the caller goes on with the job that `handover` names.
    pub has_successor: bool,
    pub handover: Handover,
    pub has_folder_columns: bool,
    pub follow: Option<Duration>,
    /// The share by position. It is the whole list if `host_shard` is set.
    pub shard: Shard,
    pub host_shard: Option<HostShard>,
    pub storage: Storage,
    pub choice: Choice,
    pub sniffer: Sniffer,
    pub writers: Writers,
}

impl Settings {
    /// The columns that identify a header.
    pub fn wanted(&self) -> impl Iterator<Item = &str> {
        self.required.iter().map(String::as_str).chain(self.required.is_empty().then_some("url"))
    }

    /// Whether a file is complete and can be read. When following, an empty file may still be
    /// written to.
    pub fn is_ready(&self, file: &ListFile) -> bool {
        match self.follow {
            Some(interval) => {
                file.stat.size > 0
                    && file.stat.has_rested(interval)
                    && !self.writers.is_in_mid_line(file, self.format, interval)
            }
            None => file.stat.size > 0 || self.is_cut_to_nothing(file),
        }
    }

    /// Whether a file is empty although its format always has a header, so it must have been
    /// truncated.
    pub fn is_cut_to_nothing(&self, file: &ListFile) -> bool {
        file.stat.size == 0
            && (self.format.or(Format::of_path(&file.path)) == Some(Format::Parquet)
                || Format::is_compressed(&file.path))
    }

    /// The share of each file that is read. With `distinct` it is the whole file.
    pub fn file_shard(&self) -> Shard {
        if self.choice.distinct.is_some() { Shard::WHOLE } else { self.shard }
    }

    /// The share of the distinct values that is kept, so that a value's rows all reach one shard.
    pub fn value_shard(&self) -> Shard {
        if self.choice.distinct.is_some() { self.shard } else { Shard::WHOLE }
    }

    /// These settings, but reading the share `shard` of each file.
    pub fn reading(&self, shard: Shard) -> Self {
        Self { shard, ..self.clone() }
    }

    /// Whether the target takes this column, or `None` if there is no target.
    pub fn target_takes(&self, name: &str) -> Option<bool> {
        let target = self.target.as_ref()?;
        Some(
            self.dataset.as_ref().is_some_and(|it| it.adds_columns())
                || column::position(target, name).is_some(),
        )
    }

    pub fn check(&self) -> Result<(), ListError> {
        let shard = self.host_shard.as_ref().map_or(self.shard, |it| it.shard);
        let problem = if shard.index >= shard.count {
            format!("there is no shard {shard}; in K/N, K counts from 0 and is below N")
        } else if self.follow == Some(Duration::ZERO) {
            "the interval for following must be more than zero".to_owned()
        } else if self.inputs.iter().filter(|input| *input == "-").count() > 1 {
            "standard input can be read only once; name - once".to_owned()
        } else if self.escape.is_some_and(|it| !it.is_ascii_punctuation() || ",;|".contains(it)) {
            format!("{ESCAPE} must be an ASCII sign that is no separator, such as '\\'")
        } else if self.bad_records.as_deref().and_then(as_url).is_some() {
            format!("bad records are appended to a local file; give {BAD_RECORDS} a path")
        } else if self.choice.skip_existing.is_some() && self.choice.existing.is_none() {
            format!(
                "{SKIP_EXISTING} needs the destination's values; give them to `Files::existing`"
            )
        } else if self.skips_taken && self.dataset.is_none() {
            "`Files::skip_taken` needs an `Ingest` or a `Download`".to_owned()
        } else {
            return Ok(());
        };
        Err(ListError::Setting { problem })
    }
}
