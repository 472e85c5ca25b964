//! Chooses rows and columns before anything is fetched.
//!
//! A row must match the filter, fit the target, be the first of its distinct value, be new to the
//! destination and lie within the limit, in that order.

mod chooser;
mod existing;
mod quota;
mod saved;

use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::Setting;

pub(crate) use self::chooser::{Chooser, Chosen};
pub use self::existing::{ExistingValues, ValueBatches};
pub(crate) use self::quota::quota;
pub(crate) use self::saved::{SavedChoice, Tally, spell_rows};
use crate::columns::find;
use crate::names::same_name;
use crate::setting::{DISTINCT, FILTER, SELECT, SKIP_EXISTING};
use crate::settings::Settings;
use crate::shard::Shard;
use crate::{ListError, RowFilter};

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

impl Settings {
    /// Whether a column is in the batches that the source emits.
    pub fn emits(&self, column: &str) -> bool {
        let selected = &self.choice.select;
        selected.is_empty() || selected.iter().chain(&self.required).any(|it| same_name(it, column))
    }

    /// Whether a column must be read from the lists.
    pub fn reads(&self, column: &str) -> bool {
        self.emits(column) || self.choice.names(column)
    }

    /// The indexes in `schema` of the emitted columns: those selected, then other required ones.
    pub fn emitted_columns(&self, schema: &Schema) -> Vec<usize> {
        if self.choice.select.is_empty() {
            return (0..schema.fields().len()).collect();
        }
        let mut indexes = Vec::new();
        for name in self.choice.select.iter().chain(&self.required) {
            indexes.extend(position(schema, name).filter(|index| !indexes.contains(index)));
        }
        indexes
    }

    /// The schema of the emitted batches, given that of the columns that are read.
    pub fn emitted_schema(&self, schema: &Schema) -> SchemaRef {
        let fields = self.emitted_columns(schema).into_iter().map(|at| schema.field(at).clone());
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// This process's place among the shards, however they split the input.
    pub fn own_shard(&self) -> Shard {
        self.host_shard.as_ref().map_or(self.shard, |by_host| by_host.shard)
    }

    /// Checks the choice against the columns that are read. `unread` names the lists' other ones.
    pub fn check_choice(&self, schema: &SchemaRef, unread: &[String]) -> Result<(), ListError> {
        let refuse = |problem| Err(ListError::Setting { problem });
        let is_absent = |(_, name): &(_, &String)| position(schema, name).is_none();
        if let Some((setting, name)) = self.choice.named_columns().find(is_absent) {
            let found = schema.fields().iter().map(|field| field.name()).chain(unread);
            let found: Vec<_> = found.take(50).map(|name| without_secrets(name)).collect();
            let hint =
                if setting == FILTER { ". If it is a text, put it in single quotes" } else { "" };
            return refuse(format!(
                "{setting} names the column {name:?}, and the lists have only {found:?}{hint}"
            ));
        }
        if let Some(name) = self.choice.skip_existing.as_ref().filter(|name| !self.emits(name)) {
            return refuse(format!(
                "{SKIP_EXISTING} needs the column {name:?} to be stored; add it to \
                 {SELECT}"
            ));
        }
        match self.choice.filter.as_ref().map(|filter| filter.check(schema)) {
            Some(Err(error)) => refuse(error.to_string()),
            _ => Ok(()),
        }
    }
}

fn position(schema: &Schema, name: &str) -> Option<usize> {
    find(schema.fields().iter().map(|field| -> &Field { field }), name)
}
