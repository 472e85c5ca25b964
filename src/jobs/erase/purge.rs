//! Removes the files that still hold erased bytes: those of old snapshots, and of dead runs.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use blobflow_table::files::{name_of, tag_in};
use blobflow_table::{Hold, Remains, SnapshotRetention};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::Erase;
use crate::jobs::error::Error;
use crate::jobs::inspect::{Inspector, Leftover, Phase};

/// How long it waits for a job that is starting to commit the files of its earlier run.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// What [`Erase::purge`] removed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Purge {
    /// The number of snapshots that expired.
    pub snapshots: u64,
    /// The number of files that only those needed, or that dead runs had left.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// What keeps files that hold the erased bytes, or may. Deal with each, and erase again.
    pub held_by: Vec<Hold>,
}

impl Erase {
    pub(super) async fn remove_remains(
        &self,
        inspector: &Inspector,
        Remains { last_snapshot, mut held_by }: Remains,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<Purge, Error> {
        let (age, first_kept) = (Some(Duration::ZERO), Some(last_snapshot + 1));
        let retention = SnapshotRetention { age, count: Some(1), first_kept, is_purge: true };
        let expiry = inspector.table.expire(&retention, self.dry_run, progress).await?;
        let (snapshots, files, bytes) = (expiry.snapshots, expiry.files, expiry.bytes);
        let mut purge = Purge { snapshots, files, bytes, held_by: Vec::new() };
        held_by.extend(expiry.held_by);
        held_by.extend(self.remove_leftovers(inspector, &mut purge).await?);
        purge.held_by.extend(held_by);
        Ok(purge)
    }

    /// Returns what keeps the uncommitted files that may hold the bytes.
    async fn remove_leftovers(
        &self,
        inspector: &Inspector,
        purge: &mut Purge,
    ) -> Result<BTreeSet<Hold>, Error> {
        let (started, mut pause, mut suspects) = (Instant::now(), FIRST_PAUSE, None);
        loop {
            let found = inspector.sweep(!self.dry_run, true).await?;
            let (garbage, mut kept): (Vec<_>, Vec<_>) =
                found.into_iter().partition(Leftover::is_garbage);
            purge.files += garbage.len() as u64;
            purge.bytes += garbage.iter().map(|file| file.bytes).sum::<u64>();
            // A job's current files hold rows that are not in the table yet, and a file that
            // appears from now on was not copied from one with the bytes.
            kept.retain(|file| !file.is_being_written);
            let first: &HashSet<_> =
                suspects.get_or_insert_with(|| kept.iter().map(|it| it.path.clone()).collect());
            kept.retain(|file| first.contains(&file.path));
            let may_end = kept.iter().any(|file| file.phase == Phase::Running);
            if !may_end || self.dry_run || started.elapsed() > PATIENCE {
                return Ok(holds_of(&kept));
            }
            sleep(pause).await;
            pause = (pause * 2).min(PATIENCE / 10);
        }
    }
}

/// One for each writer.
fn holds_of(files: &[Leftover]) -> BTreeSet<Hold> {
    let hold = |file: &Leftover| file.job.clone().map_or(Hold::File(file.path.clone()), Hold::Job);
    let by_writer: HashMap<_, _> =
        files.iter().map(|it| (tag_in(name_of(&it.path)), hold(it))).collect();
    by_writer.into_values().collect()
}
