//! Points a primary-key table's descriptors to where the table is now.
//!
//! They hold the absolute paths at which its `.managed.blob` packs were written, and a table can be
//! moved or copied.

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use blobflow_blob::{Descriptor, arrays};
use paimon::DataSplit;
use paimon::spec::DataField;

use crate::base::blob_cells::has_blob_files;
use crate::base::names::PACK;
use crate::{ReadError, descriptors};

pub(crate) struct PackFolder {
    /// The partition's folder, with a slash. A pack may lie in any of its buckets.
    partition: String,
    columns: Vec<usize>,
}

impl PackFolder {
    /// `None` unless the table keeps packs in its own folder.
    pub fn of(table: &paimon::Table, fields: &[DataField], part: &DataSplit) -> Option<Self> {
        let schema = table.schema();
        if schema.primary_keys().is_empty()
            || schema.options().contains_key("data-file.external-paths")
        {
            return None;
        }
        let columns = (0..fields.len()).filter(|at| has_blob_files(schema, &fields[*at])).collect();
        Some(Self { partition: format!("{}/", part.bucket_path().rsplit_once('/')?.0), columns })
    }

    pub fn relocate(&self, columns: &mut [ArrayRef]) -> Result<(), ReadError> {
        for &at in &self.columns {
            let column = &columns[at];
            let mut stored = arrays::elements(column).as_binary::<i64>().iter().flatten();
            if stored.any(|it| Descriptor::from_bytes(it).is_ok_and(|it| self.moved(&it).is_some()))
            {
                let relocate = |blob: Descriptor| self.moved(&blob).unwrap_or(blob).to_bytes();
                let values =
                    (0..column.len()).map(|row| Ok(descriptors(column, row)?.map(relocate)));
                columns[at] = arrays::build(
                    &values.collect::<Result<Vec<_>, ReadError>>()?,
                    column.data_type(),
                )?;
            }
        }
        Ok(())
    }

    fn moved(&self, blob: &Descriptor) -> Option<Descriptor> {
        Some(Descriptor::new(self.new_path(blob.uri())?, blob.offset(), blob.length()))
    }

    /// Where the pack that was written at `path` is now, if that is another place.
    pub fn new_path(&self, path: &str) -> Option<String> {
        if !path.ends_with(PACK) || path.starts_with(&self.partition) {
            return None;
        }
        Some(format!("{}{}", self.partition, &path[path.rfind("/bucket-")? + 1..]))
    }
}
