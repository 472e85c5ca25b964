//! The files of a record of takedowns. Each is JSON, and is named `RANDOM-CRC.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Digest, ValueColumn};

/// Some values of one column that were erased, with what their rows held, or that were lifted.
///
/// Each pair starts with the value that led to it, so that lifting the value lifts the pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Takedown {
    /// The column that chose the rows.
    pub column: ValueColumn,
    /// The snapshot in which they were found.
    pub snapshot: i64,
    /// Whether it was inferred from rows that say `erased`. Its values are then their URLs.
    #[serde(default)]
    pub is_inferred: bool,
    /// The values, whether a row had them or not.
    pub values: BTreeSet<Digest>,
    /// The rows' URLs.
    pub urls: BTreeSet<(Digest, Digest)>,
    /// Their bodies, as stored and as served.
    pub bodies: BTreeSet<(Digest, Digest)>,
    /// Their ids, or their primary keys, alone and [within](Digest::within) each file of their versions.
    pub rows: BTreeSet<(Digest, Digest)>,
    /// The values that it lifts, by the file that has them. So a lift needs no clock, and leaves
    /// a later takedown of the same value standing.
    pub lifts: BTreeMap<String, BTreeSet<Digest>>,
}

impl Takedown {
    /// One that holds nothing.
    pub fn new(column: ValueColumn) -> Self {
        let (values, urls, bodies, rows, lifts) = Default::default();
        Self { column, snapshot: 0, is_inferred: false, values, urls, bodies, rows, lifts }
    }

    /// A name that no other file has, and the file's content.
    pub fn encode(&self) -> (String, Vec<u8>) {
        let json = serde_json::to_vec(self).unwrap_or_default();
        (format!("{}{}", uuid::Uuid::new_v4().simple(), ending(&json)), json)
    }

    /// Drops the values for which `keep` is false, and their pairs.
    fn retain(&mut self, keep: impl Fn(&Digest) -> bool) {
        self.values.retain(&keep);
        for pairs in [&mut self.urls, &mut self.bodies, &mut self.rows] {
            pairs.retain(|(value, _)| keep(value));
        }
    }
}

fn ending(json: &[u8]) -> String {
    format!("-{:08x}.json", crc32fast::hash(json))
}

/// A file of the record that is not as it was written.
#[derive(Debug, thiserror::Error)]
#[error(
    "the record of takedowns has a damaged file, {0}; restore it, or delete it and erase again"
)]
pub struct DamagedTakedown(String);

/// A whole record by the names of its files, without what has been lifted.
#[derive(Debug, Default)]
pub struct TakedownFiles(pub BTreeMap<String, Takedown>);

impl TakedownFiles {
    /// Takes each file's name and content.
    pub fn decode(
        files: impl IntoIterator<Item = (String, impl AsRef<[u8]>)>,
    ) -> Result<Self, DamagedTakedown> {
        let (mut all, mut lifts) = (BTreeMap::new(), Vec::new());
        for (name, json) in files {
            let json = Some(json.as_ref()).filter(|json| name.ends_with(&ending(json)));
            let parsed = json.and_then(|json| serde_json::from_slice::<Takedown>(json).ok());
            let mut takedown = parsed.ok_or_else(|| DamagedTakedown(name.clone()))?;
            lifts.extend(std::mem::take(&mut takedown.lifts));
            all.insert(name, takedown);
        }
        for (name, lifted) in lifts {
            all.entry(name).and_modify(|it| it.retain(|value| !lifted.contains(value)));
        }
        Ok(Self(all))
    }

    /// The file that lifts those values of `wanted` that are in the record. In an inferred takedown
    /// it also lifts their URLs.
    pub fn lift(&self, wanted: &Takedown) -> Takedown {
        let mut lift = Takedown::new(wanted.column.clone());
        let urls = wanted.urls.iter().map(|it| it.1).chain(wanted.values.iter().copied()).collect();
        for (name, takedown) in &self.0 {
            let values = match takedown.is_inferred {
                true => &takedown.values & &urls,
                false if takedown.column.name != wanted.column.name => continue,
                false => &takedown.values & &wanted.values,
            };
            lift.lifts.extend((!values.is_empty()).then(|| (name.clone(), values)));
        }
        lift
    }
}
