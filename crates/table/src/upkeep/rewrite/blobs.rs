//! Rewrites the `.blob` files of an append table.

use std::cmp::Reverse;
use std::ops::Range;

use blobflow_runtime::BoxError;
use futures::future::try_join_all;
use paimon::spec::DataFileMeta;
use roaring::RoaringTreemap;

use super::blob_files::{BlobFiles, Slot, Slots};
use super::{READS_AT_ONCE, Replacement, Rewriter, with_sequences_of};
use crate::ReadError;
use crate::base::parts;
use crate::write::key_file::rewritten;

const NO_ROW_IDS: &str = "a BLOB file has no row ids";

/// A range of rows in one BLOB column, and every file of that column within it.
pub(crate) struct BlobRun {
    pub column: String,
    pub rows: Range<i64>,
    pub files: Vec<DataFileMeta>,
}

/// Those of the row ids in `all` that lie in `range`.
pub(crate) fn among(all: &RoaringTreemap, range: &Range<i64>) -> impl Iterator<Item = i64> {
    let mut ids = all.iter();
    ids.advance_to(range.start.cast_unsigned());
    ids.map(u64::cast_signed).take_while(|id| *id < range.end)
}

impl Rewriter {
    /// Replaces one `.blob` file with a copy that has NULL in place of the records at `row_ids`.
    /// It writes nothing if it has none there.
    pub(crate) async fn null_blobs(
        &self,
        into: &mut Replacement,
        file: &DataFileMeta,
        row_ids: &RoaringTreemap,
    ) -> Result<(), ReadError> {
        let rewrite = async {
            let rows = parts::row_ids(file).ok_or(NO_ROW_IDS)?;
            let io = self.scan.table().file_io();
            let mut slots: Vec<_> = Slots::of(io, &into.files.folder, file).await?.iter().collect();
            let mut has_changed = false;
            for id in among(row_ids, &rows) {
                if let slot @ Slot::Record(_) = &mut slots[(id - rows.start) as usize] {
                    (*slot, has_changed) = (Slot::Null, true);
                }
            }
            if has_changed {
                self.write_blobs(into, &slots, rows.start, file).await?;
                into.removed.push(file.clone());
            }
            Ok::<_, BoxError>(())
        };
        rewrite.await.map_err(|error| self.failed(error))
    }

    /// Replaces the files of `run` with ones that have no layers and no placeholders. A file of at
    /// least `large` bytes stays if no layer changes any of its rows. Rows in no file become NULL,
    /// and so do the `deleted` ones.
    pub(crate) async fn merge_blobs(
        &self,
        into: &mut Replacement,
        run: &BlobRun,
        large: i64,
        deleted: &RoaringTreemap,
    ) -> Result<(), BoxError> {
        let (io, folder) = (self.scan.table().file_io(), into.files.folder.clone());
        let mut newest_first: Vec<_> = run.files.iter().collect();
        newest_first.sort_by_key(|file| Reverse(file.max_sequence_number));
        let mut values = vec![Slot::Placeholder; (run.rows.end - run.rows.start) as usize];
        let mut kept = Vec::new();
        for some in newest_first.chunks(READS_AT_ONCE) {
            let reads: Vec<_> = some.iter().map(|file| Slots::of(io, &folder, file)).collect();
            for (file, slots) in some.iter().zip(try_join_all(reads).await?) {
                let start = (file.first_row_id.ok_or(NO_ROW_IDS)? - run.rows.start) as usize;
                let rows = start..start + slots.iter().len();
                let mut is_all_current = true;
                for (value, slot) in values[rows.clone()].iter_mut().zip(slots.iter()) {
                    is_all_current &= *value == Slot::Placeholder && slot != Slot::Placeholder;
                    if *value == Slot::Placeholder {
                        *value = slot;
                    }
                }
                match is_all_current && file.file_size >= large {
                    true => kept.push(rows),
                    false => into.removed.push((*file).clone()),
                }
            }
        }
        values.iter_mut().filter(|it| **it == Slot::Placeholder).for_each(|it| *it = Slot::Null);

        among(deleted, &run.rows)
            .for_each(|id| values[(id - run.rows.start) as usize] = Slot::Null);
        let like = DataFileMeta {
            write_cols: Some(vec![run.column.clone()]),
            schema_id: self.scan.definition().id(),
            ..with_sequences_of(into.parts[0].data_files()[0].clone(), &run.files)
        };
        kept.push(values.len()..values.len());
        kept.sort_by_key(|rows| rows.start);
        let mut start = 0;
        for rows in kept {
            let first_row_id = run.rows.start + start as i64;
            self.write_blobs(into, &values[start..rows.start], first_row_id, &like).await?;
            start = rows.end;
        }
        Ok(())
    }

    /// The new files take their column and sequence numbers from `like`.
    async fn write_blobs(
        &self,
        into: &mut Replacement,
        slots: &[Slot],
        mut first_row_id: i64,
        like: &DataFileMeta,
    ) -> Result<(), BoxError> {
        let mut files = BlobFiles::new(self, ".blob");
        files.append(slots, &mut into.files).await?;
        for file in files.close().await? {
            let row_count = file.lengths.len() as i64;
            into.added.push(DataFileMeta {
                file_size: file.size.cast_signed(),
                first_row_id: Some(first_row_id),
                row_count,
                column_max_sequence_numbers: None,
                ..rewritten(&file.path, like)?
            });
            first_row_id += row_count;
        }
        Ok(())
    }
}
