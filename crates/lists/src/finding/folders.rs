//! Columns that are stored only in folder names, as in Hive's `lang=en/part-0.parquet`.

use std::fmt;
use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::names::same_name;

/// What Hive, Spark and pyarrow write for NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The names and values that a file's folders give it, outermost first.
#[derive(Clone, Debug, Default)]
pub(crate) struct FolderColumns(pub Vec<(String, Option<String>)>);

impl FolderColumns {
    /// The columns in the names of `folder` and its parents, up to the first not named `KEY=VALUE`.
    pub fn around(folder: &Path) -> Self {
        let names = folder.iter().rev().take_while(|name| parse(&name.to_string_lossy()).is_some());
        let innermost_first: Vec<_> = names.collect();
        innermost_first.iter().rev().fold(Self::default(), |outer, name| outer.enter(name))
    }

    /// Adds the columns named in the relative path `folders`. If a name repeats, the inner folder
    /// wins.
    pub fn enter(&self, folders: impl AsRef<Path>) -> Self {
        let mut all = self.0.clone();
        for column in folders.as_ref().iter().filter_map(|name| parse(&name.to_string_lossy())) {
            all.retain(|(name, _)| !same_name(name, &column.0));
            all.push(column);
        }
        Self(all)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Whether `other` is a file in another partition, so that the same content is different rows.
    pub fn contradict(&self, other: &Path) -> bool {
        let other = || Self::default().enter(other.parent().unwrap_or(other)).0;
        self.0.iter().any(|(name, value)| other().iter().any(|it| it.0 == *name && it.1 != *value))
    }
}

impl fmt::Display for FolderColumns {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let write = |(name, value): &(_, Option<String>)| {
            write!(out, "{name}={}/", value.as_deref().unwrap_or(NULL))
        };
        self.0.iter().try_for_each(write)
    }
}

fn parse(folder: &str) -> Option<(String, Option<String>)> {
    let (name, value) = folder.split_once('=').filter(|(name, _)| !name.trim().is_empty())?;
    let decode = |text| percent_decode_str(text).decode_utf8().map_or(text.into(), String::from);
    Some((decode(name.trim()), (!matches!(value, "" | NULL)).then(|| decode(value))))
}
