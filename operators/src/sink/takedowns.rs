//! Keeps a running job in line with the takedowns that are recorded beside it.
//!
//! A checkpoint's files cannot change, and an erasure does not see them before their commit. But an
//! erasure records before it searches, and a job reads the record after it commits. So one of the
//! two finds each row, and erases it.

use std::collections::BTreeSet;

use blobflow_fetch::Guards;
use blobflow_runtime::Recovery;
use blobflow_table::{Eraser, ReadError, Table};

/// Has `guards` obey the table's takedowns as they are now.
pub async fn follow_takedowns(address: &Table, guards: &Guards) -> Result<(), ReadError> {
    if let Some(takedowns) = address.newer_takedowns(&guards.known_takedowns()).await? {
        guards.obey(takedowns);
    }
    Ok(())
}

/// Erases what a commit added of rows that were taken down while they were on their way.
pub struct TakedownWatch {
    recovered_epoch: u64,
    /// The record's files at the last barrier, which all rows of the next commit have obeyed.
    obeyed: Option<BTreeSet<String>>,
}

impl TakedownWatch {
    /// Starts from the checkpoint that the sink recovers.
    pub fn new(recovery: &Recovery) -> Self {
        Self { recovered_epoch: recovery.epoch(), obeyed: None }
    }

    /// Call it after each checkpoint's commit, with the `snapshot` if it made one.
    pub async fn follow(
        &mut self,
        address: &Table,
        guards: Option<&Guards>,
        epoch: u64,
        snapshot: Option<i64>,
    ) -> Result<(), ReadError> {
        // Nothing tells what an earlier run knew.
        let mut obeyed = BTreeSet::new();
        if let Some(guards) = guards.filter(|_| epoch > self.recovered_epoch) {
            let known = guards.known_takedowns().files().clone();
            obeyed = self.obeyed.replace(known.clone()).unwrap_or(known);
            follow_takedowns(address, guards).await?;
            if *guards.known_takedowns().files() == obeyed {
                return Ok(());
            }
        }
        match snapshot {
            Some(snapshot) => Box::pin(Eraser::catch_up(address, &obeyed, snapshot)).await,
            None => Ok(()),
        }
    }
}
