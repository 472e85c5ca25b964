//! Writes files to a local folder or a bucket, and deletes those that no checkpoint keeps.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_runtime::{Cancelled, TaskContext};
use futures::{StreamExt, TryStreamExt, stream};

use super::early_sync::{self, EarlySync};
use super::upload::{Claim, Receipt, Upload, Uploader};
use super::writeback;
use crate::{Bucket, io_error};

/// How many files are synced at once, over all tasks. Each holds a descriptor.
const SYNCS_AT_ONCE: usize = 16;

/// A file cannot be written or made durable.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {path}: {cause}")]
pub struct OutputError {
    /// The file or folder.
    pub path: PathBuf,
    /// What went wrong.
    pub cause: io::Error,
}

impl OutputError {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self { path: path.to_owned(), cause }
    }
}

/// Where one task's files go: below a local folder, or into a bucket.
pub struct Outputs {
    root: PathBuf,
    context: TaskContext,
    uploader: Option<Uploader>,
    early_sync: EarlySync,
}

impl Outputs {
    /// Prepares to write below `root`. With a `bucket`, `root` and all later paths are URLs in that
    /// bucket. It must be called from the task that `context` belongs to.
    pub fn new(
        root: impl Into<PathBuf>,
        bucket: Option<Bucket>,
        context: &TaskContext,
    ) -> Arc<Self> {
        let uploader = bucket.map(|bucket| Uploader::new(bucket, context));
        let (context, early_sync) = (context.clone(), EarlySync::default());
        Arc::new(Self { root: root.into(), context, uploader, early_sync })
    }

    /// The folder that holds all the files.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Takes ownership of a file that other code wrote, so that it is deleted unless it is kept.
    pub fn claim(&self, path: PathBuf) -> Result<Unsealed, OutputError> {
        Unsealed::new(path.clone(), self.uploader.as_ref()).map_err(OutputError::at(&path))
    }

    /// Writes the whole of a small file.
    pub async fn write(&self, path: PathBuf, bytes: Vec<u8>) -> Result<Unsealed, OutputError> {
        self.claim(path.clone())?.write(bytes, &self.context).await.map_err(OutputError::at(&path))
    }

    /// Waits until closed files would survive a power cut: they and their folders are synced, or
    /// their uploads are complete.
    pub async fn make_durable(&self, files: &mut [Unsealed]) -> Result<(), OutputError> {
        if self.uploader.is_some() {
            for file in files {
                if let Some(mut receipt) = file.receipt.take() {
                    receipt.wait().await.map_err(OutputError::at(file.path()))?;
                }
            }
            return Ok(());
        }
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let folders = paths
            .iter()
            .flat_map(|path| path.ancestors().skip(1).take_while(|it| it.starts_with(&self.root)));
        let folders = folders.collect::<BTreeSet<_>>().into_iter().map(PathBuf::from).collect();
        self.sync_all(paths).await?;
        self.sync_all(folders).await?;
        let confirmed = self.early_sync.confirm().await;
        confirmed.map_err(|(path, cause)| OutputError { path, cause: io::Error::other(cause) })
    }

    async fn sync_all(&self, paths: Vec<PathBuf>) -> Result<(), OutputError> {
        let at_once = (SYNCS_AT_ONCE / self.context.parallelism()).max(1);
        let sync = async |path: PathBuf| {
            let (file, task) = (path.clone(), self.context.clone());
            let sync =
                move || task.fail_point("output.sync").and_then(|()| File::open(file)?.sync_all());
            let synced = self.context.blocking(sync).await.map_err(io::Error::other);
            synced.flatten().map_err(OutputError::at(&path))
        };
        stream::iter(paths).map(Ok).try_for_each_concurrent(at_once, sync).await
    }
}

/// A file that no checkpoint refers to yet. Dropping it deletes the file, unless [`Unsealed::keep`]
/// is called.
#[derive(Debug)]
pub struct Unsealed {
    /// A local path, or a URL if the file is in a bucket.
    path: PathBuf,
    claim: Option<Claim>,
    receipt: Option<Receipt>,
    is_kept: bool,
}

impl Unsealed {
    /// The file is in a bucket if there is an `uploader`.
    fn new(path: PathBuf, uploader: Option<&Uploader>) -> io::Result<Self> {
        let claim = uploader.map(|uploader| uploader.claim(&path)).transpose()?;
        Ok(Self { path, claim, receipt: None, is_kept: false })
    }

    /// Its path, or its URL in a bucket.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the whole of a small file.
    async fn write(self, bytes: Vec<u8>, context: &TaskContext) -> io::Result<Self> {
        let Some(Claim { object, .. }) = &self.claim else {
            let write = context.blocking(move || fs::write(self.path(), bytes).map(|()| self));
            return write.await.map_err(io::Error::other)?;
        };
        object.operator().write(&object.key, bytes).await.map_err(io_error)?;
        Ok(self)
    }

    /// Keeps the file, because a checkpoint is about to name it.
    pub fn keep(mut self) {
        self.is_kept = true;
        self.claim.take().into_iter().for_each(Claim::keep);
    }
}

impl Drop for Unsealed {
    fn drop(&mut self) {
        if self.claim.is_none() && !self.is_kept {
            // If this fails, nothing refers to the file, and `blobflow clean` removes it later.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A local file or an upload that is being written. [`OutputFile::park`] closes its descriptor
/// between writes, so that many can be in progress at once.
pub struct OutputFile {
    /// Deletes the file if it is dropped unfinished.
    pub name: Unsealed,
    /// The file itself, or the current part of its upload.
    file: Option<File>,
    upload: Option<Upload>,
    size: u64,
    /// The size at which the last early sync started.
    synced_size: u64,
    outputs: Arc<Outputs>,
}

impl OutputFile {
    /// Starts a new file. This and all other methods block.
    pub fn create(path: PathBuf, outputs: &Arc<Outputs>) -> io::Result<Self> {
        let (uploader, context) = (outputs.uploader.as_ref(), &outputs.context);
        context.fail_point("output.create")?;
        if uploader.is_some() {
            let output = Self::new(Unsealed::new(path, uploader)?, None, 0, outputs);
            return Ok(Self { upload: Some(Upload::new(context)?), ..output });
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create_new(&path)?;
        Ok(Self::new(Unsealed::new(path, None)?, Some(file), 0, outputs))
    }

    /// Goes on with a local file that a checkpoint has kept at this `size`. The file is never
    /// deleted.
    pub(crate) fn reopen(path: PathBuf, size: u64, outputs: &Arc<Outputs>) -> io::Result<Self> {
        if path.metadata()?.len() != size {
            return Err(io::Error::other("its size has changed since the last checkpoint"));
        }
        let mut name = Unsealed::new(path, None)?;
        name.is_kept = true;
        Ok(Self { synced_size: size, ..Self::new(name, None, size, outputs) })
    }

    /// Starts the file as a hard link to a spill file of `size` bytes, which saves copying them.
    /// Returns `None` if the output is in a bucket or on another file system.
    pub fn adopt(spill: &Path, size: u64, path: PathBuf, outputs: &Arc<Outputs>) -> Option<Self> {
        if outputs.uploader.is_some() {
            return None;
        }
        path.parent().map_or(Ok(()), fs::create_dir_all).ok()?;
        fs::hard_link(spill, &path).ok()?;
        Some(Self::new(Unsealed::new(path, None).ok()?, None, size, outputs))
    }

    fn new(name: Unsealed, file: Option<File>, size: u64, outputs: &Arc<Outputs>) -> Self {
        Self { name, file, upload: None, size, synced_size: 0, outputs: outputs.clone() }
    }

    /// Returns the file, which is not durable yet, and its size.
    pub fn close(self) -> io::Result<(Unsealed, u64)> {
        let Self { mut name, upload, size, .. } = self;
        if let (Some(upload), Some(claim)) = (upload, &name.claim) {
            name.receipt = Some(upload.close(claim, size)?);
        }
        Ok((name, size))
    }

    /// Closes the file descriptor. The next write reopens it.
    pub fn park(&mut self) {
        self.file = None;
    }

    /// Appends a range of a local file. The kernel copies the bytes, so they never enter our
    /// memory.
    pub fn copy_from(&mut self, spill: &Path, offset: u64, length: u64) -> io::Result<()> {
        let mut from = File::open(spill)?;
        from.seek(SeekFrom::Start(offset))?;
        let end = self.size + length;
        while self.size < end {
            if self.outputs.context.token().is_cancelled() {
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

    /// Returns how many bytes fit in the upload's current part, starting a new part if it is full.
    /// The result is never 0, and a local file has no limit.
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
        self.outputs.context.fail_point("output.write")?;
        Ok(match &mut self.file {
            Some(file) => file,
            parked => {
                let (path, start) = match &self.upload {
                    Some(upload) => (&*upload.part, upload.span.start),
                    None => (self.name.path(), 0),
                };
                // Seek instead of appending, because `copy_file_range` refuses a file in append
                // mode.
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
                && self.outputs.early_sync.try_start(file, self.name.path(), &self.outputs.context)
            {
                self.synced_size = self.size;
            }
        }
    }
}

impl Write for OutputFile {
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

/// Writes all of `slices`, as the standard library's unstable method of this name does.
pub fn write_all_vectored(out: &mut impl Write, mut slices: Vec<IoSlice>) -> io::Result<()> {
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match out.write_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
