//! Removes the data files that dead runs wrote and no commit will ever name.
//!
//! No lock is needed, because of the order of three steps: list the files, read the jobs' states,
//! then read the commits. If a listed file's job is dead with no commit pending, the file is either
//! committed by then or never will be.

use std::collections::HashMap;

use blobflow_table::files::{self, file_tag, name_of, own_part, tag_in};
use serde::Serialize;

use super::{InspectError, Inspector, Phase, expect_local};

/// A data file that blobflow wrote, and that no snapshot, tag or branch names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// The file.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// The job that wrote it, if its state was found.
    pub job: Option<String>,
    /// What that job is doing.
    pub phase: Phase,
}

impl Leftover {
    /// Whether it is certain that no commit will ever name the file.
    pub fn is_garbage(&self) -> bool {
        matches!(self.phase, Phase::Finished | Phase::Interrupted)
    }
}

impl Inspector {
    /// Finds the uncommitted files, and changes nothing.
    pub async fn leftovers(&self) -> Result<Vec<Leftover>, InspectError> {
        expect_local(&self.table, "clean")?;
        let (table, fault) = (self.table.open().await?, self.table.fault("read"));
        let ours = files::written_by_blobflow(&table).await.map_err(&fault)?;

        let mut owners = HashMap::new();
        for (name, state) in self.states().await? {
            let Ok(state) = state else { continue };
            for id in state.ids() {
                let phase = Phase::of(&state);
                let owner = owners.entry(file_tag(id)).or_insert((name.clone(), phase));
                // If a state was copied, believe the copy that may still commit.
                if matches!(phase, Phase::Running | Phase::CommitPending) {
                    *owner = (name.clone(), phase);
                }
            }
        }

        let named = files::named(&table).await.map_err(&fault)?;
        let unnamed = ours.into_iter().filter(|(path, _)| !named.contains(own_part(name_of(path))));
        let describe = |(path, bytes): (String, u64)| {
            let (job, phase) =
                tag_in(name_of(&path)).and_then(|tag| owners.get(tag)).cloned().unzip();
            Leftover { path, bytes, job, phase: phase.unwrap_or_default() }
        };
        Ok(unnamed.map(describe).collect())
    }

    /// Deletes the [`Inspector::leftovers`] that are garbage. Returns them all, deleted or kept.
    pub async fn clean(&self) -> Result<Vec<Leftover>, InspectError> {
        let (leftovers, table) = (self.leftovers().await?, self.table.open().await?);
        for file in leftovers.iter().filter(|file| file.is_garbage()) {
            files::delete(&table, &file.path).await.map_err(self.table.fault("clean"))?;
        }
        Ok(leftovers)
    }
}
