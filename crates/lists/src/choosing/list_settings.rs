//! Which rows and columns of which lists a job reads.

use std::time::Duration;

use arrow_schema::{Schema, SchemaRef};
use blobflow_columns::column;
use blobflow_columns::secrets::without_secrets;
use blobflow_columns::url_source::{is_column_of, position_of};
use blobflow_fetch::attachment;
use blobflow_runtime::CancellationToken;
use blobflow_storage::as_url;

use super::host_shard::HostShard;
use super::{Choice, position};
use crate::ListError;
use crate::finding::{Inputs, Inventories, ListFile, Listing, Writers};
use crate::formats::{Format, Opener, Part, Shard, Sniffer, Syntax, is_compressed};
use crate::names::same_name;
use crate::setting::{BAD_RECORDS, ESCAPE, FILTER, SELECT, SKIP_EXISTING};

#[derive(Clone, Debug, Default)]
pub(crate) struct ListSettings {
    pub inputs: Inputs,
    pub syntax: Syntax,
    pub choice: Choice,
    /// The schema of the table that the rows will be written to.
    pub target: Option<SchemaRef>,
    /// Whether the target gains the columns that it lacks.
    pub target_adds_columns: bool,
    pub skips_taken: bool,
    /// True for a job that started before folder names gave columns.
    pub omits_folder_columns: bool,
    /// The share by position. It is the whole list if `host_shard` is set.
    pub shard: Shard,
    pub host_shard: Option<HostShard>,
    pub sniffer: Sniffer,
    pub writers: Writers,
    pub inventories: Inventories,
    /// Interrupts every read. Each run sets it in its own copy.
    pub stop: CancellationToken,
}

impl ListSettings {
    /// Whether the inputs are the files to store, and no lists.
    pub fn stores_files(&self) -> bool {
        self.syntax.format == Some(Format::Files)
    }

    /// For files that are to be stored, it gives only lists of examples.
    pub fn list(&self) -> Result<Listing, ListError> {
        if self.stores_files() {
            let all = self.inventories.get(&self.inputs, &self.stop)?;
            let files = all.iter().filter_map(|it| it.examples(&self.stop)).collect();
            return Ok(Listing { files, ..Listing::default() });
        }
        self.sniffer.begin_listing();
        self.inputs.list(&|file| self.sniffer.is_list(file, &self.syntax, &self.stop), &self.stop)
    }

    /// Opens lists for this shard's rows, and for the columns that are emitted or chosen by.
    pub fn opener(&self) -> Opener<'_> {
        let named = self.choice.named_columns().map(|(_, name)| name).chain(&self.syntax.required);
        let columns = named.filter(|_| !self.choice.select.is_empty()).cloned().collect();
        let part = Part { shard: self.file_shard(), columns };
        Opener { syntax: &self.syntax, part, stop: &self.stop }
    }

    /// Whether a file is complete and can be read. When following, an empty file may still be
    /// written to.
    pub fn is_ready(&self, file: &ListFile) -> bool {
        let Some(interval) = self.inputs.follow else {
            return file.stat.size > 0 || self.syntax.is_cut_to_nothing(file);
        };
        let is_json =
            matches!(self.syntax.named_format(&file.path), Some(Format::Json | Format::JsonLines));
        file.stat.size > 0
            && file.stat.has_rested(interval)
            && (is_compressed(&file.path) || !self.writers.is_in_mid_line(file, is_json, interval))
    }

    /// The share of each file that is read. With `distinct` it is the whole file.
    pub fn file_shard(&self) -> Shard {
        if self.choice.distinct.is_some() { Shard::WHOLE } else { self.shard }
    }

    /// The share of the distinct values that is kept, so that a value's rows all reach one shard.
    pub fn value_shard(&self) -> Shard {
        if self.choice.distinct.is_some() { self.shard } else { Shard::WHOLE }
    }

    /// Whether a column is in the batches that the source emits.
    pub fn emits(&self, column: &str) -> bool {
        let selected = &self.choice.select;
        selected.is_empty()
            || selected.iter().any(|it| same_name(it, column))
            || self
                .syntax
                .required
                .iter()
                .any(|it| same_name(it, column) || is_column_of(it, column))
    }

    /// The indexes in `schema` of the emitted columns: those selected, then other required ones.
    pub fn emitted_columns(&self, schema: &Schema) -> Vec<usize> {
        if self.choice.select.is_empty() {
            return (0..schema.fields().len()).collect();
        }
        let mut indexes = Vec::new();
        for name in self.choice.select.iter().chain(&self.syntax.required) {
            let index = position(schema, name).or_else(|| position_of(schema, name));
            indexes.extend(index.filter(|index| !indexes.contains(index)));
        }
        indexes.extend(attachment::columns_in(schema));
        indexes
    }

    /// This process's place among the shards, however they split the input.
    pub fn own_shard(&self) -> Shard {
        self.host_shard.as_ref().map_or(self.shard, |by_host| by_host.shard)
    }

    /// Whether the target takes this column, or `None` if there is no target.
    pub fn target_takes(&self, name: &str) -> Option<bool> {
        Some(column::position(self.target.as_ref()?, name).is_some() || self.target_adds_columns)
    }

    pub fn check(&self) -> Result<(), ListError> {
        let shard = self.own_shard();
        let problem = if shard.index >= shard.count {
            format!("there is no shard {shard}; in K/N, K counts from 0 and is below N")
        } else if self.inputs.follow == Some(Duration::ZERO) {
            "the interval for following must be more than zero".to_owned()
        } else if self.inputs.paths.iter().filter(|input| *input == "-").count() > 1 {
            "standard input can be read only once; name - once".to_owned()
        } else if self
            .syntax
            .escape
            .is_some_and(|it| !it.is_ascii_punctuation() || ",;|".contains(it))
        {
            format!("{ESCAPE} must be an ASCII sign that is no separator, such as '\\'")
        } else if self.inputs.bad_records.as_deref().and_then(as_url).is_some() {
            format!("bad records are appended to a local file; give {BAD_RECORDS} a path")
        } else if self.choice.skip_existing.is_some() && self.choice.existing.is_none() {
            format!(
                "{SKIP_EXISTING} needs the destination's values; give them to `Files::existing`"
            )
        } else {
            return Ok(());
        };
        Err(ListError::Setting { problem })
    }

    /// Checks the choice against the columns that are read. `unread` names the lists' other ones.
    pub fn check_choice(&self, schema: &SchemaRef, unread: &[String]) -> Result<(), ListError> {
        let refuse = |problem| Err(ListError::Setting { problem });
        let is_absent = |(_, name): &(_, &String)| position(schema, name).is_none();
        if let Some((setting, name)) = self.choice.named_columns().find(is_absent) {
            let found = schema.fields().iter().map(|field| field.name()).chain(unread);
            let found = found.filter(|name| !attachment::is_column(name));
            let found: Vec<_> = found.take(50).map(|name| without_secrets(name)).collect();
            let hint =
                if setting == FILTER { ". If it is a text, put it in single quotes" } else { "" };
            return refuse(format!(
                "{setting} names the column {name:?}, and the lists have only {found:?}{hint}"
            ));
        }
        if let Some(name) = self.choice.skip_existing.as_ref().filter(|name| !self.emits(name)) {
            return refuse(format!(
                "{SKIP_EXISTING} needs the column {name:?} to be stored; add it to {SELECT}"
            ));
        }
        match self.choice.filter.as_ref().map(|filter| filter.check(schema)) {
            Some(Err(error)) => refuse(error.to_string()),
            _ => Ok(()),
        }
    }
}
