//! Chooses rows and columns before anything is fetched.
//!
//! A row must match the filter, fit the target, be the first of its distinct value, be new to the
//! destination and lie within the limit, in that order.

mod chooser;
mod existing;
mod fit;
mod host_shard;
mod list_settings;
mod quota;
mod saved;
mod value_set;

use std::sync::Arc;

use arrow_schema::{Field, Schema};
use blobflow_runtime::Setting;

pub(crate) use self::chooser::{Chooser, Chosen};
pub use self::existing::{ExistingValues, ValueBatches};
pub(crate) use self::fit::Fit;
pub(crate) use self::host_shard::HostShard;
pub(crate) use self::list_settings::ListSettings;
pub(crate) use self::quota::quota;
pub(crate) use self::saved::{SavedChoice, Tally, spell_rows};
pub use self::value_set::{ValueHash, ValueIndex, ValueIndexBuilder, ValueSet, hash_values};
use crate::filter::RowFilter;
use crate::formats::find;
use crate::names::same_name;
use crate::setting::{DISTINCT, FILTER, SELECT, SKIP_EXISTING};

#[derive(Clone, Debug)]
pub(crate) struct Choice {
    /// Empty for all columns.
    pub select: Vec<String>,
    pub filter: Option<RowFilter>,
    pub distinct: Option<String>,
    pub skip_existing: Option<String>,
    pub existing: Option<Arc<dyn ExistingValues>>,
    /// Over all shards.
    pub limit: Option<u64>,
    /// For the values of `distinct` and `skip_existing` together.
    pub memory: u64,
}

impl Default for Choice {
    fn default() -> Self {
        let (select, filter, distinct, skip_existing, existing, limit) = Default::default();
        Self { select, filter, distinct, skip_existing, existing, limit, memory: 64 << 20 }
    }
}

impl Choice {
    /// Each column that a setting names, with that setting.
    pub fn named_columns(&self) -> impl Iterator<Item = (Setting, &String)> {
        let filtered = self.filter.iter().flat_map(RowFilter::columns);
        (self.select.iter().map(|name| (SELECT, name)))
            .chain(filtered.map(|name| (FILTER, name)))
            .chain(self.distinct.iter().map(|name| (DISTINCT, name)))
            .chain(self.skip_existing.iter().map(|name| (SKIP_EXISTING, name)))
    }

    pub fn names(&self, column: &str) -> bool {
        self.named_columns().any(|(_, name)| same_name(name, column))
    }
}

fn position(schema: &Schema, name: &str) -> Option<usize> {
    find(schema.fields().iter().map(|field| -> &Field { field }), name)
}
