//! A data file on its way into the table.

use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use blobflow_runtime::{Cancelled, TaskContext};

use crate::fetch::SPILL_HEADER;
use crate::writeback;

/// A file that no checkpoint names yet. It is deleted unless it is kept.
#[derive(Debug)]
pub(super) struct Unsealed(PathBuf);

impl Unsealed {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Unsealed {
    fn drop(&mut self) {
        if !self.0.as_os_str().is_empty() {
            // What stays is unreferenced, and `blobflow clean` finds it.
            let _ = fs::remove_file(&self.0);
        }
    }
}

/// A file that is being written. It can give up its descriptor and go on later.
pub(super) struct Output {
    pub name: Unsealed,
    file: Option<File>,
    pub size: u64,
    context: TaskContext,
}

impl Output {
    pub(super) fn create(path: PathBuf, context: &TaskContext) -> io::Result<Self> {
        context.fail_point("output.create")?;
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create_new(&path)?;
        Ok(Self::new(path, Some(file), 0, context))
    }

    /// Makes a spill file of `size` bytes the start of this one, so that they are written once.
    /// `None` if it lies on another file system.
    pub(super) fn adopt(
        spill: &Path,
        size: u64,
        path: PathBuf,
        context: &TaskContext,
    ) -> Option<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all).ok()?;
        fs::hard_link(spill, &path).ok()?;
        Some(Self::new(path, None, size, context))
    }

    fn new(path: PathBuf, file: Option<File>, size: u64, context: &TaskContext) -> Self {
        Self { name: Unsealed(path), file, size, context: context.clone() }
    }

    pub(super) fn park(&mut self) {
        self.file = None;
    }

    /// Copies a spill file's payload within the kernel.
    pub(super) fn copy_spill(&mut self, spill: &Path, length: u64) -> io::Result<()> {
        let mut from = File::open(spill)?;
        from.seek(SeekFrom::Start(SPILL_HEADER))?;
        let end = self.size + length;
        while self.size < end {
            if self.context.token().is_cancelled() {
                return Err(io::Error::other(Cancelled));
            }
            let mut piece = (&from).take((end - self.size).min(writeback::PIECE));
            match io::copy(&mut piece, self.file()?)? {
                0 => return Err(io::Error::other(format!("{} is cut short", spill.display()))),
                count => self.advance(count),
            }
        }
        Ok(())
    }

    fn file(&mut self) -> io::Result<&mut File> {
        self.context.fail_point("output.write")?;
        Ok(match &mut self.file {
            Some(file) => file,
            parked => {
                // Not in append mode, which rules out copying within the kernel.
                let mut file = File::options().write(true).open(self.name.path())?;
                file.seek(SeekFrom::Start(self.size))?;
                parked.insert(file)
            }
        })
    }

    fn advance(&mut self, count: u64) {
        self.size += count;
        self.file
            .iter()
            .for_each(|file| writeback::after_growth(file, self.size - count, self.size));
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let count = self.file()?.write_vectored(slices)?;
        self.advance(count as u64);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes a file's bytes, or a folder's names, durable.
pub(super) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
