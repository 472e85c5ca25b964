//! Parts that several commands' reports share.

use std::collections::BTreeMap;
use std::time::Instant;

use blobflow::table::Table;
use serde_json::Value;

use super::run::Ended;

/// Formats the total on a new line, and below it a line for each kind, largest first.
pub(super) fn by_count(title: &str, counts: &BTreeMap<String, u64>) -> String {
    let mut kinds: Vec<_> = counts.iter().collect();
    kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let total = format!("\n{title:10}{}", counts.values().sum::<u64>());
    kinds.iter().fold(total, |text, (kind, count)| format!("{text}\n{:10}{count} {kind}", ""))
}

/// A job's own `fields`, with those that every job reports.
pub(super) fn json_of(mut fields: Value, ended: &Ended, table: &Table, started: Instant) -> String {
    fields["outcome"] = ended.word().into();
    fields["error"] = ended.error().into();
    fields["table"] = table.name().into();
    fields["seconds"] = (started.elapsed().as_millis() as f64 / 1e3).into();
    fields.to_string()
}
