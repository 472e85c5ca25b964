//! The drafts that earlier runs left and no checkpoint names.

use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::Folder;

use crate::error::ExportError;

/// They are listed when a run starts, and removed only when it commits a checkpoint of its own. A
/// run that has been taken over cannot store one, so by then it is certain that no newer run had
/// begun, and that none will go back to a checkpoint which names them.
#[derive(Default)]
pub(crate) struct Leftovers {
    pub names: Vec<String>,
    /// That of the checkpoint which the run started from.
    pub epoch: u64,
}

impl Leftovers {
    pub(crate) async fn remove_after_commit(
        &mut self,
        epoch: u64,
        folder: Folder,
        context: &TaskContext,
    ) -> Result<(), TaskError> {
        if epoch == self.epoch || self.names.is_empty() {
            return Ok(());
        }
        let names = std::mem::take(&mut self.names);
        let remove = move || names.iter().try_for_each(|name| folder.remove(name));
        Ok(context.blocking(remove).await?.map_err(ExportError::from)?)
    }
}
