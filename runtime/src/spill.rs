//! The I/O manager: private scratch directories that do not outlive their task.
//!
//! A directory's owner holds a file lock on it, which the system releases when the process dies. So
//! a directory that we can lock was left by a killed process, and is safe to delete.

use std::env::temp_dir;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::JobError;

const PREFIX: &str = "blobflow-spill-";

#[derive(Clone, Debug, Default)]
pub(crate) struct IoManager {
    pub chosen_roots: Vec<PathBuf>,
}

impl IoManager {
    fn roots(&self) -> Vec<PathBuf> {
        if self.chosen_roots.is_empty() { vec![temp_dir()] } else { self.chosen_roots.clone() }
    }

    /// Removes what dead processes left. A root may be shared with other users, whose directories
    /// we cannot touch, so failures are only logged.
    pub(crate) fn sweep(&self) {
        for entry in self.roots().iter().flat_map(fs::read_dir).flatten().flatten() {
            let ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
            if ours
                && entry.file_type().is_ok_and(|kind| kind.is_dir())
                && let Ok(handle) = File::open(entry.path())
                && handle.try_lock().is_ok()
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!(%error, path = %entry.path().display(), "cannot sweep");
            }
        }
    }

    /// Makes a task's directory. A node's tasks are spread over the roots round-robin.
    pub(crate) fn create(&self, task_index: usize) -> Result<SpillDir, JobError> {
        let roots = self.roots();
        let root = &roots[task_index % roots.len()];
        SpillDir::create(root).map_err(|cause| JobError::Spill { root: root.clone(), cause })
    }
}

/// A directory that is removed when this is dropped, or swept after a kill.
#[doc(hidden)]
#[derive(Debug)]
pub struct SpillDir {
    path: PathBuf,
    _lock: File,
}

impl SpillDir {
    /// Sweeps `root` and makes a directory there, for work that belongs to no task.
    pub fn new_in(root: PathBuf) -> io::Result<Self> {
        IoManager { chosen_roots: vec![root.clone()] }.sweep();
        Self::create(&root)
    }

    fn create(root: &Path) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        loop {
            let path = root.join(format!("{PREFIX}{}", uuid::Uuid::new_v4().simple()));
            DirBuilder::new().mode(0o700).create(&path)?;
            // Until we hold its lock, another job's sweep may delete the directory. If so, try
            // again.
            let handle = match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                handle => handle?,
            };
            handle.lock()?;
            if path.try_exists()? {
                return Ok(Self { path, _lock: handle });
            }
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                let message = format!("cannot remove {}: {error}", self.path.display());
                Err(io::Error::new(error.kind(), message))
            }
            _ => Ok(()),
        }
    }
}

impl Drop for SpillDir {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            tracing::warn!(%error, "a spill directory is left for the next start to sweep");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_removes_only_what_a_dead_owner_left() {
        let root = tempfile::tempdir().unwrap();
        let manager = IoManager { chosen_roots: vec![root.path().to_owned()] };
        let live = manager.create(0).unwrap();
        let (dead, foreign) = (root.path().join(format!("{PREFIX}x")), root.path().join("notes"));
        for dir in [&dead, &foreign] {
            fs::create_dir(dir).unwrap();
            fs::write(dir.join("stage"), "bytes").unwrap();
        }
        manager.sweep();
        assert_eq!([live.path(), &dead, &foreign].map(Path::exists), [true, false, true]);
    }
}
