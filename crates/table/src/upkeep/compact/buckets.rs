//! Plans the compaction of a primary-key table.
//!
//! A bucket is a series of *sorted runs*. Each file at level 0 is a run, and so are all the files of
//! one higher level together. Paimon expects older rows at higher levels, so a merge always takes
//! the newest runs.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use blobflow_runtime::BoxError;
use futures::future::try_join_all;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::tiers::FEWEST_INPUTS;
use super::{MergePolicy, MergeTask, large_blob_file};
use crate::TableScan;
use crate::base::names::name_of;
use crate::base::parts;
use crate::upkeep::rewrite::{KeyMerge, packs_of};

const REQUESTS_AT_ONCE: usize = 16;

pub(super) async fn plan(
    scan: &TableScan,
    parts: &[DataSplit],
    policy: MergePolicy,
) -> Result<Vec<MergeTask>, BoxError> {
    let mut tasks = Vec::new();
    for bucket in parts::whole_buckets(parts)? {
        let mut files = bucket.data_files().to_vec();
        // A rewrite would drop columns that were just added, and the crate misreads Avro files.
        let is_unknown = |file: &DataFileMeta| {
            file.schema_id > scan.definition().id() || file.file_name.ends_with(".avro")
        };
        if files.iter().any(is_unknown) {
            continue;
        }
        files.sort_by_key(|file| (Reverse(file.level), file.max_sequence_number));
        let runs: Vec<_> =
            files.chunk_by(|one, next| one.level == next.level && one.level > 0).collect();
        let target_size = scan.definition().core_options().target_file_size();
        let start = if policy.tiered { first_of_tier(&runs, target_size) } else { 0 };
        let (older, chosen) = runs.split_at(start);
        if chosen.len() < if policy.tiered { FEWEST_INPUTS } else { 1 } {
            continue;
        }
        let level = match older.last() {
            Some(run) => (run[0].level - 1).max(0),
            None => top_level(scan).max(files[0].level),
        };
        let files = chosen.concat();
        let mut packs = HashMap::new();
        if policy.blobs {
            packs = small_packs(scan, &bucket, &files).await?;
        }
        if chosen.len() > 1 || !packs.is_empty() {
            let (vacate, packs) = packs.into_iter().unzip();
            let key_merge = Some(KeyMerge { files, level, keeps_tombstones: start > 0, vacate });
            tasks.push(MergeTask { parts: vec![bucket], key_merge, packs, ..MergeTask::default() });
        }
    }
    Ok(tasks)
}

/// The oldest of `runs` that a tiered merge takes: the first that does not outweigh all newer ones.
fn first_of_tier(runs: &[&[DataFileMeta]], target_size: i64) -> usize {
    let rows = |run: &[DataFileMeta]| run.iter().map(|file| file.row_count).sum::<i64>();
    let bytes = |run: &&[DataFileMeta]| run.iter().map(|file| file.file_size).sum::<i64>();
    let mut newer: i64 = runs.iter().map(|run| rows(run)).sum();
    let outweighs = |run: &&&[DataFileMeta]| {
        newer -= rows(run);
        rows(run) > newer
    };
    let mut start = runs.iter().take_while(outweighs).count();
    // An output of several files would be several runs at level 0, so it needs a free level.
    if runs[start..].iter().map(bytes).sum::<i64>() >= target_size {
        start = runs[..start].iter().take_while(|run| run[0].level > 1).count();
    }
    start
}

/// The level of a fully compacted bucket, as Paimon derives it from the table's options.
fn top_level(scan: &TableScan) -> i32 {
    let option = |key| scan.definition().options().get(key)?.trim().parse::<i32>().ok();
    let from_levels = option("num-levels").map(|levels| levels - 1);
    from_levels.or(option("num-sorted-run.compaction-trigger")).unwrap_or(5).max(1)
}

/// The name and size of each small pack that `files` use, if there are several.
async fn small_packs(
    scan: &TableScan,
    bucket: &DataSplit,
    files: &[DataFileMeta],
) -> Result<HashMap<String, u64>, BoxError> {
    let (mut paths, mut small) = (BTreeSet::new(), HashMap::new());
    for some in files.chunks(REQUESTS_AT_ONCE) {
        let reads: Vec<_> = some.iter().map(|file| packs_of(scan, bucket, file)).collect();
        paths.extend(try_join_all(reads).await?.into_iter().flatten());
    }
    for some in Vec::from_iter(paths).chunks(REQUESTS_AT_ONCE) {
        let stats: Vec<_> =
            some.iter().map(|path| scan.table().file_io().get_status(path)).collect();
        for (path, status) in some.iter().zip(try_join_all(stats).await?) {
            if status.size.cast_signed() < large_blob_file(scan) {
                small.insert(name_of(path).to_owned(), status.size);
            }
        }
    }
    Ok(if small.len() > 1 { small } else { HashMap::new() })
}
