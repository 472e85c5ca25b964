//! Plans to drop the bytes of an append table's deleted rows. The rows keep their ids, and stay hidden.

use std::collections::HashMap;

use blobflow_runtime::BoxError;
use paimon::DataSplit;
use roaring::RoaringTreemap;

use super::MergeTask;
use crate::TableScan;
use crate::base::names::is_blob_file;
use crate::base::parts::{self, row_ids, row_ids_of_part};
use crate::upkeep::rewrite::{Slot, Slots, among, size_of};

/// A file is rewritten once one part in this many of it belongs to deleted rows.
const WORTHWHILE: u64 = 10;

/// Adds to `tasks`. Those that merge BLOB files drop such bytes on the way.
pub(super) async fn plan<'a>(
    scan: &TableScan,
    parts: impl Iterator<Item = &'a DataSplit>,
    tasks: &mut Vec<MergeTask>,
) -> Result<(), BoxError> {
    let mut owners = HashMap::new();
    for (nth, task) in tasks.iter().enumerate() {
        owners
            .extend(task.parts.iter().filter_map(|part| Some((row_ids_of_part(part)?.start, nth))));
    }
    let parts: Vec<_> = parts.filter(|part| parts::has_deletions(part)).collect();
    for part in parts {
        let Some(first) = row_ids_of_part(part).map(|ids| ids.start) else { continue };
        let positions = scan.deleted_in(part).await?;
        let deleted: RoaringTreemap =
            positions.iter().map(|at| first as u64 + u64::from(at)).collect();
        let runs = owners.get(&first).map_or(&[][..], |nth| &tasks[*nth].blob_runs);
        let mut thinned = Vec::new();
        for file in part.data_files() {
            let Some(ids) = row_ids(file).filter(|_| is_blob_file(file)) else { continue };
            if runs.iter().any(|run| run.files.contains(file))
                || among(&deleted, &ids).next().is_none()
            {
                continue;
            }
            let slots = Slots::of(scan.table().file_io(), part.bucket_path(), file).await?;
            let size = |id: i64| match slots.get((id - ids.start) as usize) {
                Slot::Record((_, bytes)) => bytes.end - bytes.start,
                _ => 0,
            };
            let dead: u64 = among(&deleted, &ids).map(size).sum();
            thinned.extend((dead * WORTHWHILE >= size_of(file)).then(|| file.clone()));
        }
        let task = match owners.get(&first) {
            Some(nth) => &mut tasks[*nth],
            None if thinned.is_empty() => continue,
            None => tasks.push_mut(MergeTask { parts: vec![part.clone()], ..MergeTask::default() }),
        };
        task.thinned.extend(thinned);
        task.deleted |= deleted;
    }
    Ok(())
}
