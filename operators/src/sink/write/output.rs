//! A data file on its way into the table.

use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_runtime::{Cancelled, TaskContext};

use super::early_sync;
use super::segment::FileRules;
use super::upload::{Claim, Receipt, Upload, Uploader};
use crate::fetch::SPILL_HEADER;
use crate::storage::io_error;
use crate::writeback;

/// A file that no checkpoint names yet. It is deleted unless it is kept.
#[derive(Debug)]
pub(super) struct Unsealed {
    /// A URL, in a bucket.
    path: PathBuf,
    claim: Option<Claim>,
    receipt: Option<Receipt>,
}

impl Unsealed {
    /// The file is in a bucket if there is an `uploader`.
    pub(super) fn new(path: PathBuf, uploader: Option<&Uploader>) -> io::Result<Self> {
        let claim = uploader.map(|uploader| uploader.claim(&path)).transpose()?;
        Ok(Self { path, claim, receipt: None })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the whole of a small file.
    pub(super) async fn write(self, bytes: Vec<u8>, context: &TaskContext) -> io::Result<Self> {
        let Some(Claim { object, .. }) = &self.claim else {
            let write = context.blocking(move || fs::write(self.path(), bytes).map(|()| self));
            return write.await.map_err(io::Error::other)?;
        };
        object.operator().write(&object.key, bytes).await.map_err(io_error)?;
        Ok(self)
    }

    /// Waits until a closed file is in its bucket.
    pub(super) async fn uploaded(&mut self) -> io::Result<()> {
        match self.receipt.take() {
            Some(mut receipt) => receipt.wait().await,
            None => Ok(()),
        }
    }

    pub(super) fn keep(mut self) {
        self.path.clear();
        self.claim.take().into_iter().for_each(Claim::keep);
    }
}

impl Drop for Unsealed {
    fn drop(&mut self) {
        if self.claim.is_none() && !self.path.as_os_str().is_empty() {
            // What stays is unreferenced, and `blobflow clean` finds it.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A file that is being written. It can give up its descriptor and go on later.
pub(super) struct Output {
    pub name: Unsealed,
    /// The file itself, or the current part of its upload.
    file: Option<File>,
    upload: Option<Upload>,
    size: u64,
    /// The size at which the last early sync started.
    synced_size: u64,
    rules: Arc<FileRules>,
}

impl Output {
    pub(super) fn create(path: PathBuf, rules: &Arc<FileRules>) -> io::Result<Self> {
        let (uploader, context) = (rules.uploader.as_ref(), &rules.context);
        context.fail_point("output.create")?;
        if uploader.is_some() {
            let output = Self::new(Unsealed::new(path, uploader)?, None, 0, rules);
            return Ok(Self { upload: Some(Upload::new(context)?), ..output });
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create_new(&path)?;
        Ok(Self::new(Unsealed::new(path, None)?, Some(file), 0, rules))
    }

    /// Makes a spill file of `size` bytes the start of this local one, so that they are written
    /// once. `None` if it lies on another file system.
    pub(super) fn adopt(
        spill: &Path,
        size: u64,
        path: PathBuf,
        rules: &Arc<FileRules>,
    ) -> Option<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all).ok()?;
        fs::hard_link(spill, &path).ok()?;
        Some(Self::new(Unsealed::new(path, None).ok()?, None, size, rules))
    }

    fn new(name: Unsealed, file: Option<File>, size: u64, rules: &Arc<FileRules>) -> Self {
        Self { name, file, upload: None, size, synced_size: 0, rules: rules.clone() }
    }

    /// Returns the file, which is not durable yet, and its size.
    pub(super) fn close(self) -> io::Result<(Unsealed, u64)> {
        let Self { mut name, upload, size, .. } = self;
        if let (Some(upload), Some(claim)) = (upload, &name.claim) {
            name.receipt = Some(upload.close(claim, size)?);
        }
        Ok((name, size))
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
            if self.rules.context.token().is_cancelled() {
                return Err(io::Error::other(Cancelled));
            }
            let mut piece = (&from).take((end - self.size).min(writeback::PIECE).min(self.room()?));
            match io::copy(&mut piece, self.file()?)? {
                0 => return Err(io::Error::other(format!("{} is cut short", spill.display()))),
                count => self.advance(count),
            }
        }
        Ok(())
    }

    /// How many bytes may be written in one go. It is never 0.
    fn room(&mut self) -> io::Result<u64> {
        let (Some(upload), Some(claim)) = (&mut self.upload, &self.name.claim) else {
            return Ok(u64::MAX);
        };
        if self.size == upload.span.end {
            self.file = None;
            upload.next_part(claim)?;
        }
        Ok(upload.span.end - self.size)
    }

    fn file(&mut self) -> io::Result<&mut File> {
        self.rules.context.fail_point("output.write")?;
        Ok(match &mut self.file {
            Some(file) => file,
            parked => {
                let (path, start) = match &self.upload {
                    Some(upload) => (&*upload.part, upload.span.start),
                    None => (self.name.path(), 0),
                };
                // Not in append mode, which rules out copying within the kernel.
                let mut file = File::options().write(true).open(path)?;
                file.seek(SeekFrom::Start(self.size - start))?;
                parked.insert(file)
            }
        })
    }

    fn advance(&mut self, count: u64) {
        self.size += count;
        // A part of an upload is soon deleted, and need never reach the disk.
        if let (Some(file), None) = (&self.file, &self.upload) {
            writeback::after_growth(file, self.size - count, self.size);
            if self.size - self.synced_size >= early_sync::STEP
                && self.rules.early_sync.try_start(file, self.name.path(), &self.rules.context)
            {
                self.synced_size = self.size;
            }
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let (room, mut total) = (self.room()?, 0);
        let fitting = slices.iter().take_while(|slice| {
            total += slice.len() as u64;
            total <= room
        });
        let count = match (fitting.count(), slices.first()) {
            (0, Some(first)) => self.file()?.write(&first[..room as usize])?,
            (fitting, _) => self.file()?.write_vectored(&slices[..fitting])?,
        };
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
