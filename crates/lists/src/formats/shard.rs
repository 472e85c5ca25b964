//! Which rows of a file belong to this process.
//!
//! A share depends only on the file's own content, so other files never move it. Checkpoints
//! rely on these rules: changing one needs a new version of the position.

use std::fmt;
use std::ops::Range;

use blobflow_columns::url_source::UrlSource;
use blobflow_fetch::attachment;
use serde::{Deserialize, Serialize};

use crate::names::same_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub index: u64,
    pub count: u64,
}

impl Default for Shard {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Rotates the shares by a hash of the file, so that short files do not all favour shard 0.
    pub fn rotated(self, hash: u64) -> Self {
        let index = (u128::from(self.index) + u128::from(hash)) % u128::from(self.count);
        Self { index: index as u64, ..self }
    }

    /// Records of a text file are dealt in turn.
    pub fn owns(self, record: u64) -> bool {
        record % self.count == self.index
    }

    /// A Parquet file is cut into even runs of rows. A cut moves to the edge of a row group if
    /// one is within a twentieth of a share. `edges` ascends from 0 to the number of rows.
    pub fn rows(self, edges: &[u64]) -> Range<u64> {
        let total = edges.last().copied().unwrap_or(0);
        let cut = |index: u64| {
            let even = (u128::from(total) * u128::from(index) / u128::from(self.count)) as u64;
            let nearest = edges.iter().copied().min_by_key(|edge| edge.abs_diff(even));
            nearest.filter(|edge| edge.abs_diff(even) <= total / self.count / 20).unwrap_or(even)
        };
        cut(self.index)..cut(self.index + 1)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

/// The rows and columns of a list that are read. A dataset's log stores it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Part {
    pub shard: Shard,
    /// Empty for all columns.
    pub columns: Vec<String>,
}

impl Part {
    pub fn reads(&self, column: &str) -> bool {
        let is_on = |path: &&str| {
            same_name(path, column) || path.split('.').any(|key| same_name(key, column))
        };
        let feeds = |source: UrlSource| source.paths().iter().any(is_on);
        let is_read =
            |name: &String| same_name(name, column) || UrlSource::parse(name).is_some_and(feeds);
        self.columns.is_empty() || attachment::is_column(column) || self.columns.iter().any(is_read)
    }
}
