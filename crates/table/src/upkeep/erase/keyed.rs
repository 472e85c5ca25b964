//! Finds and erases rows in one partition of a primary-key table.
//!
//! A key whose current row matches loses every version. Any other version goes if it matches itself.
//!
//! A pack goes only when no data file lists it. So every file that lists a pack with the bytes is
//! rewritten, and takes its other values to a new pack. The same goes for a pack with a record that
//! no row points to, since nothing shows whose that was.

use std::collections::{HashMap, HashSet};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::takedown::Digest;
use blobflow_blob::{BlobValue, Descriptor};
use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::search::{Finding, Look, Work};
use super::wanted::Hits;
use super::{Columns, rows};
use crate::base::names::{PACK, name_of};
use crate::base::read_error::named;
use crate::base::{extents, parts};
use crate::read::key_merge;
use crate::read::stored::identify;
use crate::upkeep::rewrite::{KeyMerge, packs_of};
use crate::{ReadError, Replacement, Rewriter, TableScan, descriptors};

/// A file, and the keys of its versions that match.
type Rewrite = (DataFileMeta, HashSet<Digest>);

/// The files to rewrite.
pub(super) struct KeyedFiles {
    buckets: Vec<(DataSplit, Vec<Rewrite>)>,
    /// The names of the packs that hold the bytes, or may.
    pub packs: HashSet<String>,
}

/// What the rows of a partition have shown of its packs.
#[derive(Default)]
struct Packs {
    with_bytes: HashSet<String>,
    /// For each suspect pack, its path and the offsets that rows point to.
    used: HashMap<String, (String, HashSet<u64>)>,
}

/// A part that reads the versions in one file, without its tombstones.
pub(super) fn alone(
    scan: &TableScan,
    bucket: &DataSplit,
    file: &DataFileMeta,
) -> Result<DataSplit, ReadError> {
    parts::beside(bucket, vec![file.clone()]).build().map_err(scan.fault())
}

pub(super) async fn search(look: &Look<'_>, buckets: Vec<DataSplit>) -> Result<Finding, ReadError> {
    let Look { scan, search, .. } = *look;
    let (mut finding, mut packs, mut files) = (Finding::new(look), Packs::default(), Vec::new());
    let failed = |error| scan.explain("read", error);
    for (nth, bucket) in buckets.iter().enumerate() {
        let (chosen, staying) = current_rows(look, bucket).await?;
        let has_new_key = chosen.keys().any(|key| search.wanted.known(key).is_none());
        for file in bucket.data_files() {
            if search.settled.contains(&file.file_name) && !has_new_key {
                continue;
            }
            let mut listed = Vec::new();
            for path in packs_of(scan, bucket, file).await.map_err(failed)? {
                let name = name_of(&path).to_owned();
                if search.suspects(&name) {
                    packs.used.entry(name.clone()).or_insert((path, HashSet::new()));
                }
                listed.push(name);
            }
            let part = alone(scan, bucket, file)?;
            let (sighting, mut keys, mut may_settle) =
                (look.sighting(&part).await?, HashSet::new(), true);
            finding.matches.unchecked += sighting.unchecked;
            let mut batches = rows::read(scan, &part, look.reads())?;
            while let Some((rows, ids)) = batches.try_next().await? {
                let (hits, goes) = ([&sighting.hits, &chosen], |key: &_| !staying.contains(key));
                let versions = (Some(file.file_name.as_str()), goes);
                let judged = look.judge((&rows, &ids), hits, versions, &mut finding).await?;
                finding.matches.rows += judged.matches.len() as u64;
                finding.matches.bytes += packs.add(&rows, &look.columns, &judged.matches)?;
                keys.extend(judged.matches.iter().filter(|it| *it.1).map(|it| ids[*it.0]));
                may_settle &= judged.may_settle;
            }
            finding.matches.erased += keys.len() as u64;
            files.push((nth, (file.clone(), keys), listed, may_settle));
        }
    }
    let Packs { with_bytes: mut packs, used } = packs;
    for (name, (path, offsets)) in used {
        let mut unused = records_in(scan, &path).await.map_err(failed)?;
        unused
            .retain(|record| !offsets.contains(&record.offset()) && !look.is_accounted_for(record));
        if !unused.is_empty() {
            packs.insert(name);
            search.wanted.look_among(scan, unused).await?;
        }
    }

    let mut buckets: Vec<_> = buckets.into_iter().map(|bucket| (bucket, Vec::new())).collect();
    for (nth, (file, keys), listed, may_settle) in files {
        if !keys.is_empty() || listed.iter().any(|pack| packs.contains(pack)) {
            buckets[nth].1.push((file, keys));
        } else if may_settle {
            finding.settled.push(file.file_name);
        }
        finding.settled.extend(listed.into_iter().filter(|pack| !packs.contains(pack)));
    }
    buckets.retain(|(_, files)| !files.is_empty());
    // Under partial updates, the version that matches need not be the one with the BLOB.
    finding.has_remains |=
        !packs.is_empty() || (finding.matches.erased > 0 && !key_merge::newest_wins(scan));
    finding.work = (!buckets.is_empty()).then_some(Work::Keyed(KeyedFiles { buckets, packs }));
    Ok(finding)
}

/// Among the keys that have a matching version: those whose current row matches, and those whose
/// current row does not. In an old snapshot the record tells which keys matched.
async fn current_rows(
    look: &Look<'_>,
    bucket: &DataSplit,
) -> Result<(Hits, HashSet<Digest>), ReadError> {
    let (mut candidates, mut chosen, mut staying) = (HashSet::new(), Hits::new(), HashSet::new());
    for file in bucket.data_files().iter().filter(|_| look.is_latest) {
        let sighting = look.sighting(&alone(look.scan, bucket, file)?).await?;
        candidates.extend(sighting.hits.keys().copied());
    }
    if candidates.is_empty() {
        return Ok((chosen, staying));
    }
    let wanted = &look.search.wanted;
    let mut batches = rows::read(look.scan, bucket, wanted.reads())?;
    while let Some((rows, mut ids)) = batches.try_next().await? {
        let is_candidate: Vec<_> = ids.iter().map(|key| candidates.contains(key)).collect();
        let rows = filter_record_batch(&rows, &BooleanArray::from(is_candidate))?;
        ids.retain(|key| candidates.contains(key));
        wanted.add_hits(look.scan, (&rows, &ids), &mut chosen).await?;
        staying.extend(ids.into_iter().filter(|key| !chosen.contains_key(key)));
    }
    Ok((chosen, staying))
}

impl Packs {
    /// Returns the size of the matching rows' BLOBs.
    fn add(
        &mut self,
        rows: &RecordBatch,
        columns: &Columns,
        matches: &HashMap<usize, bool>,
    ) -> Result<u64, ReadError> {
        let mut bytes = 0;
        for column in &columns.blobs {
            let column = named(rows, &column.name)?;
            for row in 0..rows.num_rows() {
                for blob in
                    descriptors(column, row)?.elements().filter(|it| it.uri().ends_with(PACK))
                {
                    let pack = name_of(blob.uri());
                    if matches.contains_key(&row) {
                        bytes += blob.length().unwrap_or(0);
                        self.with_bytes.insert(pack.to_owned());
                    }
                    if let Some((_, offsets)) = self.used.get_mut(pack) {
                        offsets.insert(blob.offset());
                    }
                }
            }
        }
        Ok(bytes)
    }
}

/// A pack has one record for each BLOB, also for those of a collection.
async fn records_in(scan: &TableScan, pack: &str) -> Result<Vec<Descriptor>, BoxError> {
    let io = scan.table().file_io();
    let index = extents::read_index(io, pack, io.new_input(pack)?.metadata().await?.size).await?;
    let mut records = Vec::new();
    for row in 0..index.rows() {
        if let BlobValue::Scalar(record) = index.record(row)? {
            let (offset, length) = super::payload_of(&record);
            records.push(Descriptor::new(pack, offset, Some(length)));
        }
    }
    Ok(records)
}

impl KeyedFiles {
    pub fn parts(&self) -> impl Iterator<Item = &DataSplit> {
        self.buckets.iter().map(|(bucket, _)| bucket)
    }

    /// The names of the data files and packs.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let files = self.buckets.iter().flat_map(|(_, files)| files);
        files.map(|(file, _)| &file.file_name).chain(&self.packs)
    }

    pub async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
    ) -> Result<Vec<Replacement>, ReadError> {
        let mut replacements = Vec::new();
        for (bucket, files) in &self.buckets {
            let mut replacement = rewriter.start(bucket)?;
            for (file, keys) in files {
                let mut erase = |rows| {
                    let ids = identify(rewriter.scan(), &rows, 0)?;
                    let chosen = ids.iter().map(|key| keys.contains(key)).collect();
                    Ok((columns.erase(rows, chosen)?, Vec::new()))
                };
                let (files, vacate) = (vec![file.clone()], self.packs.clone());
                let merge = KeyMerge { files, level: file.level, keeps_tombstones: true, vacate };
                let merged = rewriter.merge_keyed(&mut replacement, &merge, &mut erase).await;
                merged.map_err(|error| rewriter.failed(error))?;
            }
            replacements.push(replacement);
        }
        Ok(replacements)
    }
}
