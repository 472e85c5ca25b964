//! Which units an edit has to look at.

use std::collections::HashSet;

use arrow_array::{ArrayRef, RecordBatch};
use blobflow_blob::takedown::Digest;
use paimon::DataSplit;
use paimon::spec::{BinaryRow, DataType, Datum, extract_datum_from_arrow};

use crate::base::parts;
use crate::{ReadError, TableScan};

/// Where some rows may be. The default is anywhere.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Sorted.
    row_ids: Option<Vec<i64>>,
    /// The type of the leading key, and its least and greatest value.
    keys: Option<(DataType, Datum, Datum)>,
    /// The folders of their buckets.
    pub buckets: Option<HashSet<String>>,
}

impl TableScan {
    /// The column by which a primary-key table's files are sorted first.
    pub fn leading_key(&self) -> Option<String> {
        self.definition().trimmed_primary_keys().into_iter().next()
    }
}

impl Scope {
    /// That of the rows with these `names`. `keys` are their [leading keys](TableScan::leading_key).
    pub fn of(
        scan: &TableScan,
        names: impl Iterator<Item = Digest>,
        keys: &[ArrayRef],
    ) -> Result<Self, ReadError> {
        let key = scan.leading_key();
        let Some(field) =
            scan.definition().fields().iter().find(|it| Some(it.name()) == key.as_deref())
        else {
            let mut ids: Vec<_> = names.map(|name| name.0 as i64).collect();
            ids.sort_unstable();
            return Ok(Self { row_ids: Some(ids), ..Self::default() });
        };
        let (kind, mut bounds) = (field.data_type(), None::<(Datum, Datum)>);
        for column in keys {
            let rows = RecordBatch::try_from_iter([("", column.clone())])?;
            for row in 0..rows.num_rows() {
                let key = extract_datum_from_arrow(&rows, row, 0, kind).map_err(scan.fault())?;
                let Some(key) = key else { return Ok(Self::default()) };
                match bounds.get_or_insert_with(|| (key.clone(), key.clone())) {
                    (least, _) if key < *least => *least = key,
                    (_, most) if key > *most => *most = key,
                    _ => {}
                }
            }
        }
        Ok(Self {
            keys: bounds.map(|(least, most)| (kind.clone(), least, most)),
            ..Self::default()
        })
    }

    pub(super) fn touches(&self, unit: &DataSplit) -> bool {
        let has_id =
            self.row_ids.as_ref().zip(parts::row_ids_of_part(unit)).is_none_or(|(ids, own)| {
                ids.get(ids.partition_point(|id| *id < own.start)).is_some_and(|id| *id < own.end)
            });
        let has_key = self.keys.as_ref().is_none_or(|(kind, least, most)| {
            let key = |row| BinaryRow::from_serialized_bytes(row).ok()?.get_datum(0, kind).ok()?;
            let file = &unit.data_files()[0];
            let is_before = key(&file.max_key).is_some_and(|last| last < *least);
            !(is_before || key(&file.min_key).is_some_and(|first| first > *most))
        });
        has_id && has_key && self.buckets.as_ref().is_none_or(|it| it.contains(unit.bucket_path()))
    }
}
