//! Where each job last ran from, in `blobflow/.places/`, if its state is not in the table's folder.
//! A copy of that state which was left behind takes the job for dead, and must not be believed.

use std::collections::HashMap;

use blobflow_runtime::{JobState, Recovery, StateDir};
use futures::{StreamExt, TryStreamExt, stream};

use crate::base::io::AT_ONCE;
use crate::base::names::file_tag;
use crate::{Table, TableError};

const FOLDER: &str = ".places";

/// The state that a job's latest run has used.
#[derive(Debug)]
pub struct StatePlace {
    attempt: u32,
    place: String,
}

impl StatePlace {
    /// Whether it is this state. The attempt shows that even if the folder has another path here.
    pub fn is(&self, folder: &StateDir, state: &JobState) -> bool {
        state.attempt() == Some(self.attempt) || place_of(folder) == self.place
    }
}

/// A state folder's full path, or its URL.
pub fn place_of(folder: &StateDir) -> String {
    let path = folder.path().canonicalize().unwrap_or_else(|_| folder.path().to_owned());
    path.to_string_lossy().trim_end_matches('/').to_owned()
}

impl Table {
    /// Call it before the run writes a file. A job with no checkpoint has a new id, and no copy.
    pub(crate) async fn note_state_place(&self, recovery: &Recovery) -> Result<(), TableError> {
        if recovery.epoch() == 0 {
            return Ok(());
        }
        let (tag, state) = (file_tag(recovery.commit_user()), recovery.context().state_dir());
        let name = format!("{FOLDER}/{tag}");
        if state.path().parent() == Some(&self.own_folder()) {
            return self.remove_own(&name).await;
        }
        self.write_own(&name, format!("{} {}", recovery.attempt(), place_of(state)).into()).await
    }

    /// For each job that was last resumed from outside the table, by the [`file_tag`] of its files.
    #[doc(hidden)]
    pub async fn state_places(&self) -> Result<HashMap<String, StatePlace>, TableError> {
        let read = |tag: String| async move {
            let text = self.read_own(&format!("{FOLDER}/{tag}")).await?.unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let (attempt, place) = text.split_once(' ').unwrap_or_default();
            Ok((tag, StatePlace { attempt: attempt.parse().unwrap_or(0), place: place.to_owned() }))
        };
        stream::iter(self.list_own(FOLDER).await?).map(read).buffered(AT_ONCE).try_collect().await
    }
}
