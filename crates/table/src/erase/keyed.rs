//! Finds and erases rows in one partition of a primary-key table.
//!
//! A pack goes only when no data file lists it. So every file that lists a pack with the bytes is
//! rewritten, and takes its other values to a new pack.

use std::collections::{HashMap, HashSet};

use arrow_array::{Array, RecordBatch};
use blobflow_blob::BlobFileReader;
use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::search::{Finding, Search, Work};
use super::wanted::Wanted;
use super::{Columns, Matches};
use crate::check::Blocking;
use crate::files::{PACK, name_of};
use crate::key_file::are_values;
use crate::key_merge::{self, SYSTEM_COLUMNS};
use crate::rewrite::packs_of;
use crate::{ReadError, Replacement, Rewriter, Scan, descriptors, parts};

/// The files to rewrite.
pub(super) struct Files {
    buckets: Vec<(DataSplit, Vec<DataFileMeta>)>,
    /// The names of the packs that hold the bytes.
    pub packs: HashSet<String>,
}

/// What the rows of a partition have shown so far.
#[derive(Default)]
struct Tally {
    matches: Matches,
    packs_with_bytes: HashSet<String>,
    /// For each suspect pack, its path and the offsets that rows point to.
    used: HashMap<String, (String, HashSet<u64>)>,
}

pub(super) async fn search(
    scan: &Scan,
    buckets: Vec<DataSplit>,
    columns: &Columns,
    search: &Search,
) -> Result<Finding, ReadError> {
    let (mut tally, mut files) = (Tally::default(), Vec::new());
    let failed = |error| scan.explain("read", error);
    for (nth, bucket) in buckets.iter().enumerate() {
        for file in bucket.data_files() {
            if search.settled.contains(&file.file_name) {
                continue;
            }
            let mut packs = Vec::new();
            for path in packs_of(scan, bucket, file).await.map_err(failed)? {
                let name = name_of(&path).to_owned();
                if search.suspects(&name) {
                    tally.used.entry(name.clone()).or_insert((path, HashSet::new()));
                }
                packs.push(name);
            }
            let before = tally.matches.erased;
            let part = parts::beside(bucket, vec![file.clone()]).build().map_err(scan.fault())?;
            let mut batches = key_merge::newest_versions(scan, &part).await?;
            while let Some(versions) = batches.try_next().await? {
                tally.add(&versions, scan, columns, &search.wanted)?;
            }
            files.push((nth, file.clone(), packs, tally.matches.erased > before));
        }
    }
    let Tally { matches, packs_with_bytes: mut packs, used } = tally;
    for (name, (path, offsets)) in used {
        if !packs.contains(&name) && records_in(scan, &path).await.map_err(failed)? > offsets.len()
        {
            packs.insert(name);
        }
    }

    let mut buckets: Vec<_> = buckets.into_iter().map(|bucket| (bucket, Vec::new())).collect();
    let mut settled = Vec::new();
    for (nth, file, listed, has_match) in files {
        match has_match || listed.iter().any(|pack| packs.contains(pack)) {
            true => buckets[nth].1.push(file),
            false => settled.push(file.file_name),
        }
        settled.extend(listed.into_iter().filter(|pack| !packs.contains(pack)));
    }
    buckets.retain(|(_, files)| !files.is_empty());
    let has_bytes = !packs.is_empty();
    Ok(Finding { matches, has_bytes, settled, work: Work::Keyed(Files { buckets, packs }) })
}

impl Tally {
    fn add(
        &mut self,
        versions: &RecordBatch,
        scan: &Scan,
        columns: &Columns,
        wanted: &Wanted,
    ) -> Result<(), ReadError> {
        // Paimon keeps no pack for a tombstone.
        let versions = arrow_select::filter::filter_record_batch(versions, &are_values(versions))?;
        let own = versions.columns()[SYSTEM_COLUMNS..].to_vec();
        let rows = RecordBatch::try_new(scan.schema().clone(), own)?;
        let blobs: Vec<_> = columns.blobs.iter().filter_map(|it| rows.column_by_name(it)).collect();
        let has_value = |row: &usize| blobs.iter().any(|column| column.is_valid(*row));
        self.matches.unchecked +=
            wanted.nulls_in(&rows)?.into_iter().filter(has_value).count() as u64;
        for (row, is_match) in wanted.matches_in(&rows)?.values().iter().enumerate() {
            if is_match {
                self.matches.rows += 1;
                self.matches.erased +=
                    u64::from(has_value(&row) || !columns.says_erased(&rows, row));
            } else if self.used.is_empty() {
                continue;
            }
            for column in &blobs {
                let value = descriptors(column, row)?;
                for blob in value.elements().filter(|blob| blob.uri().ends_with(PACK)) {
                    let pack = name_of(blob.uri());
                    if is_match {
                        self.matches.bytes += blob.length().unwrap_or(0);
                        self.packs_with_bytes.insert(pack.to_owned());
                    } else if let Some((_, offsets)) = self.used.get_mut(pack) {
                        offsets.insert(blob.offset());
                    }
                }
            }
        }
        Ok(())
    }
}

/// A pack has one record for each BLOB, also for those of a collection.
async fn records_in(scan: &Scan, pack: &str) -> Result<usize, BoxError> {
    let input = scan.table().file_io().new_input(pack)?;
    let file = Blocking::new(input.reader().await?, input.metadata().await?.size);
    let index = tokio::task::spawn_blocking(|| BlobFileReader::open(file)).await??;
    let records = (0..index.rows()).map(|row| index.record(row));
    Ok(records.filter(|it| it.as_ref().is_ok_and(|it| it.elements().next().is_some())).count())
}

impl Files {
    pub async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
        wanted: &Wanted,
    ) -> Result<Vec<Replacement>, ReadError> {
        let mut replacements = Vec::new();
        for (bucket, files) in &self.buckets {
            let mut replacement = rewriter.start(bucket)?;
            for file in files {
                let erase = |rows| columns.erase(rows, wanted);
                rewriter.rewrite_keyed(&mut replacement, file, &self.packs, erase).await?;
            }
            replacements.push(replacement);
        }
        Ok(replacements)
    }
}
