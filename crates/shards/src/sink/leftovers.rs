//! The drafts that earlier runs left and no checkpoint names.

use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::{Folder, OpenUpload, wait};

use crate::error::ExportError;

/// They are listed when a run starts, and removed only when it commits a checkpoint of its own. A
/// run that has been taken over cannot store one, so by then it is certain that no newer run had
/// begun, and that none will go back to a checkpoint which names them.
#[derive(Default)]
pub struct Leftovers {
    /// The drafts.
    pub names: Vec<String>,
    /// In a bucket, those that were never completed.
    pub uploads: Vec<OpenUpload>,
    /// That of the checkpoint which the run started from.
    pub epoch: u64,
}

impl Leftovers {
    /// Removes them, unless `epoch` is that of the recovery commit.
    pub async fn remove_after_commit(
        &mut self,
        epoch: u64,
        folder: Folder,
        context: &TaskContext,
    ) -> Result<(), TaskError> {
        if epoch == self.epoch || (self.names.is_empty() && self.uploads.is_empty()) {
            return Ok(());
        }
        let (names, uploads) = (std::mem::take(&mut self.names), std::mem::take(&mut self.uploads));
        let token = context.token().clone();
        let remove = move || {
            // That takes a permission which writing does not, and they are only wasted space.
            let abort = |upload: &OpenUpload| wait(&token, upload.abort()).flatten();
            if let Err(error) = uploads.iter().try_for_each(abort) {
                tracing::warn!("uploads that a killed run left stay: {error}");
            }
            names.iter().try_for_each(|name| folder.remove(name))
        };
        Ok(context.blocking(remove).await?.map_err(ExportError::from)?)
    }
}
