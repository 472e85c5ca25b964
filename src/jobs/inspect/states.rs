//! Finds and reads the states of a table's jobs, in folders and in buckets.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use blobflow_runtime::{JobState, StateDir, StateError};
use blobflow_storage::{as_url, io_error};
use blobflow_table::files::{AT_ONCE, name_of};
use futures::{StreamExt, stream};

use super::Inspector;
use crate::jobs::error::Error;

/// Each job's folder and state.
type States = Vec<(StateDir, Result<JobState, StateError>)>;

pub(super) fn job_name(folder: &StateDir) -> String {
    name_of(folder.path().to_string_lossy().trim_end_matches('/')).to_owned()
}

impl Inspector {
    /// Whether any job's state may be in a bucket.
    pub(super) fn has_shared_states(&self) -> bool {
        self.table.object().is_some() || self.state_dirs.iter().any(|it| as_url(it).is_some())
    }

    /// Reads the states in the table's folder and in `state_dirs`. A job in `to_fence` that seems
    /// dead is made so.
    pub(super) async fn states(&self, to_fence: &HashSet<String>) -> Result<States, Error> {
        let own = Some(self.table.own_folder());
        let own = own.filter(|own| self.table.object().is_some() || own.exists());
        let mut folders = Vec::new();
        for root in own.into_iter().chain(self.state_dirs.clone()) {
            let found = self.folders_at(&root).await;
            folders.extend(found.map_err(|cause| Error::StateDir { path: root, cause })?);
        }
        let read = |folder: StateDir| async move {
            let state = folder.inspect(to_fence.contains(&job_name(&folder))).await;
            state.transpose().map(|state| (folder, state))
        };
        let states: Vec<_> = stream::iter(folders).map(read).buffered(AT_ONCE).collect().await;
        Ok(states.into_iter().flatten().collect())
    }

    /// `root` and the folders in it.
    async fn folders_at(&self, root: &Path) -> io::Result<Vec<StateDir>> {
        let Some(url) = as_url(root) else {
            let (mut entries, mut all) = (tokio::fs::read_dir(root).await?, vec![root.into()]);
            while let Some(entry) = entries.next_entry().await? {
                all.push(entry.path().into());
            }
            return Ok(all);
        };
        let root =
            self.table.storage().object(url.trim_end_matches('/')).map_err(io::Error::other)?;
        let entries = root.operator().list(&root.join("").key).await.map_err(io_error)?;
        let keys = entries.iter().filter_map(|entry| entry.path().strip_suffix('/'));
        let keys = keys.filter(|key| *key != root.key).chain([root.key.as_str()]);
        Ok(keys.map(|key| root.bucket.object(key).into_state_dir()).collect())
    }
}
