//! Columns that are stored only in folder names, as in Hive's `lang=en/part-0.parquet`.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::names::same_name;

/// What Hive, Spark and pyarrow write for NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The names and values that a file's folders give it, outermost first.
#[derive(Clone, Debug, Default)]
pub(super) struct FolderColumns(pub Vec<(String, Option<String>)>);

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
}

/// Whether two files lie in different partitions, so that the same content is different rows.
pub(super) fn are_in_different_partitions(one: &Path, other: &Path) -> bool {
    let [one, other] =
        [one, other].map(|file| FolderColumns::around(file.parent().unwrap_or(file)));
    one.0.iter().any(|(name, value)| other.0.iter().any(|it| it.0 == *name && it.1 != *value))
}

fn parse(folder: &str) -> Option<(String, Option<String>)> {
    let (name, value) = folder.split_once('=').filter(|(name, _)| !name.trim().is_empty())?;
    let decode = |text| percent_decode_str(text).decode_utf8().map_or(text.into(), String::from);
    Some((decode(name.trim()), (!matches!(value, "" | NULL)).then(|| decode(value))))
}
