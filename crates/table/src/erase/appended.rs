//! Finds and erases rows in one range of row ids of an append table.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::search::{Finding, Work};
use super::wanted::Wanted;
use super::{Columns, Matches};
use crate::files::is_blob_file;
use crate::rewrite::{Slot, slots_of};
use crate::{ReadError, Replacement, Rewriter, Scan, parts};

/// The matching rows of one part.
pub(super) struct Rows {
    part: DataSplit,
    ids: BTreeSet<i64>,
    /// The BLOB files that have a record for any of them, whether a newer layer hides it or not.
    layers: Vec<DataFileMeta>,
}

pub(super) async fn search(
    scan: &Scan,
    part: DataSplit,
    columns: &Columns,
    wanted: &Wanted,
) -> Result<Finding, ReadError> {
    let no_ids = || ReadError::Invalid("cannot erase in a table whose rows have no ids".into());
    let mut id = parts::row_ids_of_part(&part).ok_or_else(no_ids)?.start;
    let plain = parts::beside(&part, parts::plain_files(&part).cloned().collect());
    let narrow = scan.project([&wanted.column].into_iter().chain(&columns.errors))?;
    let mut chunks = narrow.read(&plain.build().map_err(scan.fault())?)?;
    let (mut ids, mut to_erase, mut unchecked) = (BTreeSet::new(), BTreeSet::new(), 0);
    while let Some((rows, _)) = chunks.try_next().await? {
        for row in wanted.matches_in(&rows)?.values().set_indices() {
            ids.insert(id + row as i64);
            to_erase.extend((!columns.says_erased(&rows, row)).then_some(id + row as i64));
        }
        let nulls = wanted.nulls_in(&rows)?.into_iter();
        unchecked += nulls.filter(|row| columns.may_have_blob(&rows, *row)).count() as u64;
        id += rows.num_rows() as i64;
    }

    let (mut layers, mut bytes) = (Vec::new(), 0);
    for file in part.data_files() {
        let range = parts::row_ids(file).ok_or_else(no_ids)?;
        if !is_blob_file(file) || ids.range(range.clone()).next().is_none() {
            continue;
        }
        let slots = slots_of(scan.table().file_io(), part.bucket_path(), file).await;
        let (slots, mut has_record) = (slots.map_err(|error| scan.explain("read", error))?, false);
        for id in ids.range(range.clone()) {
            if let Slot::Record((_, record)) = &slots[(id - range.start) as usize] {
                bytes += super::payload_size(record);
                to_erase.insert(*id);
                has_record = true;
            }
        }
        layers.extend(has_record.then(|| file.clone()));
    }
    let names = part.data_files().iter().map(|file| file.file_name.clone());
    Ok(Finding {
        matches: Matches {
            rows: ids.len() as u64,
            erased: to_erase.len() as u64,
            bytes,
            unmatched: 0,
            unchecked,
        },
        has_bytes: !layers.is_empty(),
        settled: names.filter(|_| to_erase.is_empty()).collect(),
        work: Work::Appended(Rows { part, ids, layers }),
    })
}

impl Rows {
    pub async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
        wanted: &Wanted,
    ) -> Result<Replacement, ReadError> {
        let mut replacement = rewriter.start(&self.part)?;
        for file in &self.layers {
            rewriter.null_blobs(&mut replacement, file, &self.ids).await?;
        }
        rewriter.rewrite_rows(&mut replacement, |rows| columns.erase(rows, wanted)).await?;
        Ok(replacement)
    }
}
