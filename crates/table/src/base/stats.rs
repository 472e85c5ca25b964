//! The column statistics by which readers skip files and manifests.

use paimon::spec::{BinaryRow, DataField, Datum};
use serde::de::DeserializeOwned;

/// The least and greatest value of some columns, and their NULLs.
pub(crate) struct Bounds {
    fields: Vec<DataField>,
    least: Vec<Option<Datum>>,
    most: Vec<Option<Datum>>,
    nulls: Vec<u64>,
}

impl Bounds {
    pub fn new(fields: Vec<DataField>) -> Self {
        let (none, nulls) = (vec![None; fields.len()], vec![0; fields.len()]);
        Self { fields, least: none.clone(), most: none, nulls }
    }

    /// Takes in one row. `value_at` gives its value for a column's position.
    pub fn add(
        &mut self,
        value_at: impl Fn(usize, &DataField) -> paimon::Result<Option<Datum>>,
    ) -> paimon::Result<()> {
        for (at, field) in self.fields.iter().enumerate() {
            let Some(value) = value_at(at, field)? else {
                self.nulls[at] += 1;
                continue;
            };
            if self.least[at].as_ref().is_none_or(|least| value < *least) {
                self.least[at] = Some(value.clone());
            }
            if self.most[at].as_ref().is_none_or(|most| value > *most) {
                self.most[at] = Some(value);
            }
        }
        Ok(())
    }

    /// Gives a `BinaryTableStats`. The `paimon` crate does not export that type, so it is made
    /// through its serialised form.
    pub fn to_stats<Stats: DeserializeOwned>(&self) -> paimon::Result<Stats> {
        let [least, most] = [&self.least, &self.most].map(|row| {
            let types = self.fields.iter().map(DataField::data_type);
            let row: Vec<_> = row.iter().map(Option::as_ref).zip(types).collect();
            BinaryRow::from_datums(&row).to_serialized_bytes()
        });
        let json = serde_json::json!({
            "_MIN_VALUES": least, "_MAX_VALUES": most, "_NULL_COUNTS": self.nulls,
        });
        serde_json::from_str(&json.to_string()).map_err(|cause| paimon::Error::DataInvalid {
            message: "cannot encode column statistics".to_owned(),
            source: Some(cause.into()),
        })
    }
}
