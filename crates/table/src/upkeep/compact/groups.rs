//! Plans the compaction of an append table.
//!
//! A *group* is one range of row ids: a Parquet file, the layers that edits have put over it, and
//! the `.blob` files within it. Row ids stay, so only groups that follow each other can be merged.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use blobflow_runtime::BoxError;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::tiers::{self, Candidate};
use super::{MergePolicy, MergeTask, large_blob_file};
use crate::TableScan;
use crate::base::batch_size;
use crate::base::blob_cells::has_blob_files;
use crate::base::names::is_blob_file;
use crate::base::parts::{self, plain_files, row_ids, row_ids_of_part};
use crate::upkeep::rewrite::{BlobRun, size_of};

/// A group grows to about this many rows. Readers cannot split one, and an edit rewrites its
/// columns of a whole group for each commit.
const FULL_ROWS: i64 = 1 << 18;
/// A wide table's groups have fewer rows, since a footer grows with the columns of every row group.
const FULL_CELLS: i64 = 1 << 25;
/// Added to the weight of a `.blob` file, so that files of NULLs count too.
const OPEN_COST: u64 = 1024;

pub(super) async fn plan(
    scan: &TableScan,
    parts: &[DataSplit],
    policy: MergePolicy,
) -> Result<Vec<MergeTask>, BoxError> {
    let (columns, mut tasks) = (unchanged_columns(scan, parts).await?, Vec::new());
    for mut groups in parts::by_bucket(parts) {
        groups.retain(|group| group.data_files().iter().all(|file| is_known(scan, &columns, file)));
        for stretch in stretches(scan, &groups) {
            let weigh = |group: &&DataSplit| Candidate {
                weight: rows_of(group).cast_unsigned(),
                is_due: plain_files(group).count() > 1,
            };
            let candidates: Vec<_> = stretch.iter().map(weigh).collect();
            let mut merges = tiers::choose(&candidates, policy.tiered).into_iter().peekable();
            let mut at = 0;
            while at < stretch.len() {
                let merge = merges.next_if(|range| range.start == at);
                let end = merge.as_ref().map_or(at + 1, |range| range.end);
                tasks.extend(task(scan, &stretch[at..end], merge.is_some(), policy));
                at = end;
            }
        }
    }
    if policy.blobs {
        let is_safe =
            |part: &&DataSplit| part.data_files().iter().all(|it| is_known(scan, &columns, it));
        super::deleted::plan(scan, parts.iter().filter(is_safe), &mut tasks).await?;
    }
    Ok(tasks)
}

/// Each schema's id with the names that mean the same column there as now.
async fn unchanged_columns(
    scan: &TableScan,
    parts: &[DataSplit],
) -> paimon::Result<HashSet<(i64, String)>> {
    let ids: BTreeSet<_> =
        parts.iter().flat_map(DataSplit::data_files).map(|it| it.schema_id).collect();
    let mut columns = HashSet::new();
    for id in ids {
        for then in scan.table().schema_manager().schema(id).await?.fields() {
            if scan.fields().iter().any(|now| (now.id(), now.name()) == (then.id(), then.name())) {
                columns.insert((id, then.name().to_owned()));
            }
        }
    }
    Ok(columns)
}

/// False for a file that a rewrite could damage: of a newer schema, of a BLOB column that was
/// renamed or dropped, or in a layout that only other engines write.
fn is_known(scan: &TableScan, columns: &HashSet<(i64, String)>, file: &DataFileMeta) -> bool {
    let name = &file.file_name;
    let is_readable = match file.write_cols.as_deref() {
        Some([column]) if is_blob_file(file) => columns.contains(&(file.schema_id, column.clone())),
        _ => (name.ends_with(".parquet") || name.ends_with(".orc")) && !name.contains(".vector."),
    };
    is_readable
        && file.schema_id <= scan.definition().id()
        && file.first_row_id.is_some() == scan.definition().core_options().row_tracking_enabled()
}

fn rows_of(group: &DataSplit) -> i64 {
    plain_files(group).next().map_or(0, |file| file.row_count)
}

/// Cuts a bucket's groups into stretches that could each become one group. A large group is a
/// stretch by itself.
fn stretches<'a>(scan: &TableScan, groups: &'a [&'a DataSplit]) -> Vec<&'a [&'a DataSplit]> {
    let full_bytes = scan.definition().core_options().target_file_size();
    let full_rows = FULL_ROWS.min(FULL_CELLS / batch_size::width(scan.schema()) as i64);
    let bytes_of = |group| plain_files(group).map(|file| file.file_size).sum::<i64>();
    let is_small = |group| rows_of(group) < full_rows / 2 && bytes_of(group) < full_bytes / 2;
    let (mut stretches, mut start, mut rows, mut bytes) = (Vec::new(), 0, 0, 0);
    for (at, &group) in groups.iter().enumerate() {
        (rows, bytes) = (rows + rows_of(group), bytes + bytes_of(group));
        let goes_on = groups.get(at + 1).is_some_and(|&next| {
            row_ids_of_part(group).map(|it| it.end) == row_ids_of_part(next).map(|it| it.start)
                && is_small(group)
                && is_small(next)
        });
        if !goes_on || rows >= full_rows || bytes >= full_bytes {
            stretches.push(&groups[start..=at]);
            (start, rows, bytes) = (at + 1, 0, 0);
        }
    }
    stretches
}

/// The work on what will be one group, if there is any.
fn task(
    scan: &TableScan,
    groups: &[&DataSplit],
    merges_rows: bool,
    policy: MergePolicy,
) -> Option<MergeTask> {
    let mut blob_runs = Vec::new();
    if let Some((first, last)) =
        row_ids_of_part(groups.first()?).zip(row_ids_of_part(groups.last()?))
    {
        for column in scan.fields().iter().filter(|it| has_blob_files(scan.definition(), it)) {
            let stacks = stacks(groups, column.name(), first.start..last.end);
            blob_runs.extend(runs(&stacks, large_blob_file(scan), merges_rows, policy));
        }
    }
    if !merges_rows && blob_runs.is_empty() {
        return None;
    }
    let parts = groups.iter().copied().cloned().collect();
    Some(MergeTask { parts, merges_rows, blob_runs, ..MergeTask::default() })
}

/// Cuts `rows` of one BLOB column into *stacks*: the shortest ranges that no file crosses. A stack
/// has one file, or several if there are layers, or none if the column was added later.
fn stacks(groups: &[&DataSplit], column: &str, rows: Range<i64>) -> Vec<BlobRun> {
    let files = groups.iter().flat_map(|group| group.data_files()).filter(|file| {
        is_blob_file(file) && file.write_cols.iter().flatten().any(|name| name == column)
    });
    let mut files: Vec<_> = files.filter_map(|file| Some((row_ids(file)?, file))).collect();
    files.sort_by_key(|(ids, _)| ids.start);
    let stack = |rows, files| BlobRun { column: column.to_owned(), rows, files };
    let (mut stacks, mut end) = (Vec::<BlobRun>::new(), rows.start);
    for (ids, file) in files {
        match stacks.last_mut() {
            Some(last) if ids.start < end => {
                last.rows.end = end.max(ids.end);
                last.files.push(file.clone());
            }
            _ => {
                stacks.extend((end < ids.start).then(|| stack(end..ids.start, Vec::new())));
                stacks.push(stack(ids.clone(), vec![file.clone()]));
            }
        }
        end = end.max(ids.end);
    }
    stacks.extend((end < rows.end).then(|| stack(end..rows.end, Vec::new())));
    stacks
}

/// Joins stacks into the runs that get rewritten.
fn runs(stacks: &[BlobRun], large: i64, merges_rows: bool, policy: MergePolicy) -> Vec<BlobRun> {
    let is_candidate = |stack: &BlobRun| match &stack.files[..] {
        [] => true,
        [file] => policy.blobs && file.file_size < large,
        _ => policy.blobs,
    };
    let weigh = |stack: &BlobRun| Candidate {
        weight: stack.files.iter().map(size_of).sum::<u64>() + OPEN_COST,
        // Readers refuse a column whose files cover only some rows of a group, so gaps get NULLs.
        is_due: stack.files.len() > 1 || stack.files.is_empty() && merges_rows,
    };
    let mut runs = Vec::new();
    for neighbours in stacks.split(|stack| !is_candidate(stack)) {
        let candidates: Vec<_> = neighbours.iter().map(weigh).collect();
        for range in tiers::choose(&candidates, policy.tiered) {
            let (first, last) = (&neighbours[range.start], &neighbours[range.end - 1]);
            runs.push(BlobRun {
                column: first.column.clone(),
                rows: first.rows.start..last.rows.end,
                files: neighbours[range].iter().flat_map(|it| &it.files).cloned().collect(),
            });
        }
    }
    runs
}
