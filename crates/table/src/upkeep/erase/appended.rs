//! Finds and erases rows in one range of row ids of an append table.

use std::collections::BTreeSet;

use blobflow_blob::takedown::Digest;
use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::search::{Finding, Look, Work};
use super::wanted::Hits;
use super::{Columns, rows};
use crate::base::names::is_blob_file;
use crate::base::parts;
use crate::upkeep::rewrite::{Slot, Slots};
use crate::{ReadError, Replacement, Rewriter};

/// The matching rows of one part.
pub(super) struct AppendedRows {
    pub part: DataSplit,
    first_id: i64,
    ids: BTreeSet<i64>,
    /// The BLOB files that have a record for any of them, whether a newer layer hides it or not.
    layers: Vec<DataFileMeta>,
}

pub(super) async fn search(look: &Look<'_>, part: DataSplit) -> Result<Finding, ReadError> {
    let (scan, mut finding) = (look.scan, Finding::new(look));
    let no_ids = || ReadError::Invalid("cannot erase in a table whose rows have no ids".into());
    let all_ids = parts::row_ids_of_part(&part).ok_or_else(no_ids)?;
    let sighting = look.sighting(&part).await?;
    finding.matches.unchecked = sighting.unchecked;
    let (mut ids, mut to_erase, mut may_settle) = (BTreeSet::new(), BTreeSet::new(), true);
    let is_known = |id: i64| look.search.wanted.known(&Digest(id as u128)).is_some();
    if !sighting.hits.is_empty() || all_ids.clone().any(is_known) {
        let mut batches = rows::read(scan, &part, look.reads())?;
        while let Some((rows, all)) = batches.try_next().await? {
            let chosen = [&sighting.hits, &Hits::new()];
            let judged = look.judge((&rows, &all), chosen, (None, |_| true), &mut finding).await?;
            for (row, needs_work) in judged.matches {
                ids.insert(all[row].0 as i64);
                to_erase.extend(needs_work.then_some(all[row].0 as i64));
            }
            may_settle &= judged.may_settle;
        }
    }

    let mut layers = Vec::new();
    for file in part.data_files() {
        let range = parts::row_ids(file).ok_or_else(no_ids)?;
        if !is_blob_file(file) || ids.range(range.clone()).next().is_none() {
            continue;
        }
        let slots = Slots::of(scan.table().file_io(), part.bucket_path(), file).await;
        let (slots, mut has_record) = (slots.map_err(|error| scan.explain("read", error))?, false);
        for id in ids.range(range.clone()) {
            if let Slot::Record((_, record)) = slots.get((id - range.start) as usize) {
                finding.matches.bytes += super::payload_of(&record).1;
                to_erase.insert(*id);
                has_record = true;
            }
        }
        layers.extend(has_record.then(|| file.clone()));
    }
    (finding.matches.rows, finding.matches.erased) = (ids.len() as u64, to_erase.len() as u64);
    finding.has_remains |= !layers.is_empty();
    if !to_erase.is_empty() {
        finding.work =
            Some(Work::Appended(AppendedRows { part, first_id: all_ids.start, ids, layers }));
    } else if may_settle {
        finding.settled.extend(part.data_files().iter().map(|file| file.file_name.clone()));
    }
    Ok(finding)
}

impl AppendedRows {
    pub async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
    ) -> Result<Replacement, ReadError> {
        let (mut replacement, mut ids) = (rewriter.start(&self.part)?, self.first_id..);
        let erased = self.ids.iter().map(|id| id.cast_unsigned()).collect();
        for file in &self.layers {
            rewriter.null_blobs(&mut replacement, file, &erased).await?;
        }
        let erase = |rows: arrow_array::RecordBatch| {
            let chosen = ids.by_ref().take(rows.num_rows()).map(|id| self.ids.contains(&id));
            columns.erase(rows, chosen.collect())
        };
        rewriter.rewrite_rows(&mut replacement, erase).await?;
        Ok(replacement)
    }
}
