//! Finds the committed rows that upserts are about to replace.
//!
//! The table's index is loaded at the first question and then follows the commits, so a job with no
//! dead link reads nothing.

use std::path::PathBuf;

use arrow_array::ArrayRef;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_table::{Table, TableScan};
use tokio::sync::Mutex;

use crate::lookup::index::{IndexSettings, Matches, TableIndex};

/// The index's page cache.
const MEMORY: usize = 16 << 20;

/// The tasks of one attempt share it.
pub(crate) struct EarlierRows {
    address: Table,
    dir: PathBuf,
    index: Mutex<Option<TableIndex>>,
}

impl EarlierRows {
    pub(crate) fn new(address: &Table, context: &TaskContext) -> Self {
        Self { address: address.clone(), dir: context.spill_dir().into(), index: Mutex::default() }
    }

    /// The `columns` of the rows with these primary `keys`. Unless `afresh`, a row may be one that
    /// a `sequence.field` rejected, and its BLOBs may have been moved and have expired.
    pub(crate) async fn find(
        &self,
        columns: &[String],
        keys: Vec<ArrayRef>,
        afresh: bool,
        context: &TaskContext,
    ) -> Result<Matches, TaskError> {
        let mut known = self.index.lock().await;
        let mut index = match known.take().filter(|_| !afresh) {
            Some(index) => index,
            None => {
                let scan = TableScan::open(&self.address).await?.project(columns)?;
                let settings = IndexSettings {
                    keys: scan.definition().primary_keys().to_vec(),
                    dir: self.dir.clone(),
                    memory: Some(MEMORY),
                    is_approximate: true,
                    ..IndexSettings::default()
                };
                TableIndex::new(scan, settings)?
            }
        };
        context
            .token()
            .run_until_cancelled(index.refresh())
            .await
            .ok_or(TaskError::Cancelled)??;
        let view = known.insert(index).view().ok_or(TaskError::Cancelled)?;
        drop(known);
        Ok(context.blocking(move || view.probe(&keys, usize::MAX)).await??)
    }
}
