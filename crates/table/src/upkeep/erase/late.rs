//! Erases the rows that a job has committed before it learnt of their takedown.

use std::collections::{BTreeMap, BTreeSet};

use blobflow_blob::takedown::Digest;

use super::Eraser;
use crate::{ReadError, Table, TableScan};

impl Eraser {
    /// Looks in the files that are new since before `snapshot`, for the values that only other
    /// files of the record than those `obeyed` have.
    pub async fn catch_up(
        address: &Table,
        obeyed: &BTreeSet<String>,
        snapshot: i64,
    ) -> Result<(), ReadError> {
        let (record, mut late) = (address.takedown_files().await?.0, BTreeMap::new());
        let explicit = record.0.iter().filter(|(_, file)| !file.is_inferred);
        let (old, new): (Vec<_>, Vec<_>) = explicit.partition(|(name, _)| obeyed.contains(*name));
        for (_, file) in new {
            let same_column = || old.iter().filter(|it| it.1.column.name == file.column.name);
            let is_late = |value: &&Digest| !same_column().any(|it| it.1.values.contains(value));
            let values: &mut Vec<Digest> = late.entry(&file.column.name).or_default();
            values.extend(file.values.iter().filter(is_late));
        }
        for (column, values) in late.into_iter().filter(|it| !it.1.is_empty()) {
            match Self::erase_since(address, column, values, snapshot).await {
                // The commit stands, and no restart would change a refusal.
                Err(error @ (ReadError::Invalid(_) | ReadError::MissingColumn { .. })) => {
                    tracing::warn!(%error, "the last commit may hold rows that are taken down");
                }
                erased => erased?,
            }
        }
        Ok(())
    }

    async fn erase_since(
        address: &Table,
        column: &str,
        values: Vec<Digest>,
        snapshot: i64,
    ) -> Result<(), ReadError> {
        let mut eraser = Self::open(address, column, &[], false).await?;
        eraser.search.wanted.add(values);
        eraser.search.trusts_new_packs = true;
        // If that snapshot has expired, every file is searched.
        let before = TableScan::open(address).await?.plan_whole((snapshot - 1).max(0)).await;
        let files = before.iter().flatten().flat_map(|part| part.data_files());
        files.for_each(|file| eraser.search.pass_over(&file.file_name));
        eraser.run(&|_, _| {}).await.map(drop)
    }
}
