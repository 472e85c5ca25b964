//! Turns the columns of an index into those of the dataset.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use blobflow_blob::{Place, PlaceKind, SideColumn, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_runtime::BoxError;

use super::listing::Container;
use super::{Reading, ShardFolder, Unreadable, unreadable};
use crate::index::{SHARD, holds_file_names};
use crate::ranges::{self, FileRange, Ranges, Recorded};

impl ShardFolder {
    /// One column of listed `rows`. `found` keeps the ranges that had to be looked for in the shard.
    pub(super) fn column(
        &self,
        (part, reading): (usize, Reading),
        rows: &RecordBatch,
        name: &str,
        found: &mut Option<Arc<Ranges>>,
    ) -> Result<ArrayRef, Unreadable> {
        let mut convert = || -> Result<ArrayRef, BoxError> {
            let (field, shard) =
                (self.listed.field_with_name(name)?, self.listing.shards.get(part));
            let values = match rows.column_by_name(name) {
                Some(values) => cast_strictly(values, field.data_type())?,
                None if name == SHARD => {
                    Arc::new(StringArray::from(vec![shard.map(|it| &*it.name); rows.num_rows()]))
                }
                None => new_null_array(field.data_type(), rows.num_rows()),
            };
            if holds_file_names(field) {
                self.places((part, reading), rows, (name, &values), found)
            } else {
                Ok(values)
            }
        };
        let shard = self.listing.shards.get(part).map_or("", |it| &it.name);
        convert().map_err(|cause| unreadable(&self.folder, shard)(cause))
    }

    /// Replaces the file `names` of the column `blob` by their places.
    fn places(
        &self,
        (part, reading): (usize, Reading),
        rows: &RecordBatch,
        (blob, names): (&str, &ArrayRef),
        found: &mut Option<Arc<Ranges>>,
    ) -> Result<ArrayRef, BoxError> {
        let (recorded, all) = (Recorded::of(rows, blob), arrays::elements(names).len());
        let sizes = rows.column_by_name(SideColumn::Size.field(blob).name());
        let sizes = sizes
            .and_then(|it| it.as_primitive_opt::<Int64Type>())
            .filter(|_| reading == Reading::Sizes);
        let (mut places, mut next, file) = (Place::column(all), 0, part as u32);
        for row in 0..rows.num_rows() {
            for (nth, (at, name)) in
                arrays::present(names, row).zip(ranges::names_in(names, row)).enumerate()
            {
                let shard = self.listing.shards.get(part).ok_or("it lists a sample of no shard")?;
                places.append_nulls(at - std::mem::replace(&mut next, at + 1));
                let range =
                    match (recorded.as_ref().and_then(|it| it.get(row, nth)), &mut *found, sizes) {
                        (Some(range), ..) => Some(range),
                        (_, Some(found), _) => found.get(name).copied(),
                        (_, none, None) => {
                            none.insert(self.unindexed.ranges(shard)?).get(name).copied()
                        }
                        (_, _, Some(sizes)) => {
                            // The index has one size for a whole collection, so its elements count as equal.
                            let size = sizes.value(row).cast_unsigned().saturating_add(nth as u64)
                                / arrays::present(names, row).count() as u64;
                            Place { file, offset: 0, size, kind: PlaceKind::Unlocated, name: &[] }
                                .append_to(&mut places);
                            continue;
                        }
                    };
                // An index is data, so a name in it must not lead out of the folder.
                let range = range.filter(|_| !name.contains('/') && !name.starts_with('.'));
                let FileRange { offset, size, crc } =
                    range.ok_or_else(|| format!("it lacks {name:?}"))?;
                let name = if shard.container == Container::Files { name.as_bytes() } else { &[] };
                Place { file, offset, size, kind: PlaceKind::Range(crc), name }
                    .append_to(&mut places);
            }
        }
        places.append_nulls(all - next);
        Ok(arrays::replace_elements(names, Arc::new(places.finish()))?)
    }
}
