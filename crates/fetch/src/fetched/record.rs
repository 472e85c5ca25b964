//! What a dataset remembers of how its BLOB columns are filled. It holds no secret.

use std::collections::BTreeMap;

use blobflow_blob::{HASH_OPTION, SOURCE_OPTION, TRANSFORM_OPTION};
use blobflow_columns::column;

use crate::base::PUBLIC_ONLY_RULE;

/// The prefixes of the options that a BLOB column's name follows.
const OF_A_COLUMN: [&str; 3] = [SOURCE_OPTION, HASH_OPTION, TRANSFORM_OPTION];

/// A dataset's rules. A table keeps them among its options, and a shard folder in a file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// Each rule's name and value. Several values stand on lines of their own.
    pub options: BTreeMap<String, String>,
    /// Until a dataset has rows, a job may give it other rules.
    pub has_rows: bool,
}

impl Record {
    /// Notes what the hosts of the dataset's first rows have shown, unless a job has said otherwise.
    pub fn with_verdict(mut self, is_public: Option<bool>) -> Self {
        if let Some(is_public) = is_public {
            self.options.entry(option(PUBLIC_ONLY_RULE)).or_insert(is_public.to_string());
        }
        self
    }

    /// Notes that its lists are public or internal. Public outweighs what another job has found.
    pub fn add_verdict(&mut self, is_public: bool) {
        let known = self.options.entry(option(PUBLIC_ONLY_RULE)).or_default();
        *known = (is_public || known == "true").to_string();
    }

    /// Pairs of a BLOB column and the column of its URLs.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        self.with_prefix(SOURCE_OPTION)
    }

    /// The option with this `prefix` of the BLOB column `blob`, if rows were stored under it.
    pub fn of_column(&self, prefix: &str, blob: &str) -> Option<&str> {
        self.last_given(prefix, blob).filter(|_| self.has_rows)
    }

    /// The same, even if no row was.
    pub(super) fn last_given(&self, prefix: &str, blob: &str) -> Option<&str> {
        self.with_prefix(prefix).find(|(name, _)| column::is_same(name, blob)).map(|it| it.1)
    }

    /// Whether it knows if its lists are public.
    pub fn has_verdict(&self) -> bool {
        self.has_rows && self.options.contains_key(&option(PUBLIC_ONLY_RULE))
    }

    /// The columns from which `blob` is filled, as far as it knows: its URLs, and then its hashes.
    pub fn inputs_of(&self, blob: &str) -> Vec<String> {
        let source = self.of_column(SOURCE_OPTION, blob);
        let hashes = source.and(self.of_column(HASH_OPTION, blob)).unwrap_or_default();
        source.into_iter().chain(hashes.lines()).map(str::to_owned).collect()
    }

    fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        let all = self.options.iter();
        all.filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    /// The options that hold whatever a job gives: all, or with no rows those of no column.
    pub(super) fn lasting(&self) -> BTreeMap<String, String> {
        let mut options = self.options.clone();
        options.retain(|key, _| self.has_rows || !OF_A_COLUMN.iter().any(|it| key.starts_with(it)));
        options
    }
}

pub(super) fn option(rule: &str) -> String {
    format!("blobflow.fetch.{rule}")
}
