//! Keeps a local file open while consecutive BLOB descriptors point into it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::error::Fault;
use blobflow_runtime::lock;

/// The file that the latest descriptor pointed into, kept open for the next one.
#[derive(Clone, Default)]
pub(super) struct OpenSource(Arc<Mutex<Option<NamedFile>>>);

type NamedFile = (PathBuf, Arc<File>);

impl OpenSource {
    pub fn get_or_open(
        &self,
        path: &Path,
        open: impl FnOnce() -> Result<Arc<File>, Fault>,
    ) -> Result<Arc<File>, Fault> {
        if let Some((_, file)) = lock(&self.0).as_ref().filter(|(open, _)| open == path) {
            return Ok(file.clone());
        }
        let file = open()?;
        *lock(&self.0) = Some((path.to_owned(), file.clone()));
        Ok(file)
    }

    pub fn forget(&self, path: &Path) {
        lock(&self.0).take_if(|(open, _)| open == path);
    }
}
