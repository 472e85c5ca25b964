//! The temporary file of a body that does not fit in memory. Every call here blocks, and closes the file again.

use std::fs::{self, File, OpenOptions};
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use blobflow_blob::RECORD_MAGIC;
use blobflow_runtime::job_setting::SPILL_ROOT;
use blobflow_runtime::{Cancelled, TaskContext};
use bytes::Bytes;
use futures::FutureExt;
use tokio::runtime::Handle;

use crate::base::{Fault, LocalFault, Shortage, is_out_of_descriptors};

/// The bytes ahead of the payload. They begin a BLOB record, so the file can become a BLOB file.
pub const SPILL_HEADER: u64 = RECORD_MAGIC.len() as u64;
/// A spilled object of this size becomes a BLOB file of its own instead of being copied.
pub const OWN_FILE_SIZE: u64 = 32 << 20;
const READ_SIZE: u64 = 1 << 20;

pub(crate) struct SpillFile {
    context: TaskContext,
    path: PathBuf,
    payload: u64,
    crc: crc32fast::Hasher,
    exists: bool,
    /// The file will stay, so its bytes should reach the disk while more arrive.
    pub will_be_kept: bool,
}

impl SpillFile {
    /// Names a file, which the first append creates.
    pub fn new(context: &TaskContext) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let path = context.spill_dir().join(format!("stage-{}", NEXT.fetch_add(1, Relaxed)));
        let crc = crc32fast::Hasher::new();
        Self { context: context.clone(), path, payload: 0, crc, exists: false, will_be_kept: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn len(&self) -> u64 {
        self.payload
    }

    pub fn crc(&self) -> u32 {
        self.crc.clone().finalize()
    }

    pub fn append(&mut self, chunks: &[Bytes]) -> Result<(), Fault> {
        let mut slices = Vec::with_capacity(chunks.len() + 1);
        let mut file = if self.exists {
            self.open("write", OpenOptions::new().append(true))?
        } else {
            slices.push(IoSlice::new(&RECORD_MAGIC));
            self.open("create", OpenOptions::new().append(true).create_new(true))?
        };
        let created = !std::mem::replace(&mut self.exists, true);
        chunks.iter().for_each(|chunk| self.crc.update(chunk));
        slices.extend(chunks.iter().map(|chunk| IoSlice::new(chunk)));
        let written = match created {
            true => self.context.fail_point("stage.write"),
            false => Ok(()),
        };
        written
            .and_then(|()| blobflow_storage::write_all_vectored(&mut file, slices))
            .map_err(|error| self.fault("write", error))?;
        let before = SPILL_HEADER + self.payload;
        self.payload += chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>();
        if self.will_be_kept {
            blobflow_storage::writeback::after_growth(&file, before, SPILL_HEADER + self.payload);
        }
        Ok(())
    }

    /// Confirms that the closed file holds all that was written.
    pub fn close(&self) -> Result<(), LocalFault> {
        let closed = self.context.fail_point("stage.close").and_then(|()| fs::metadata(&self.path));
        match closed.map_err(|error| self.fault("close", error))?.len() {
            size if size == SPILL_HEADER + self.payload => Ok(()),
            _ => Err(self.fault("close", io::Error::other("something else changed its size"))),
        }
    }

    pub fn open_to_read(&self) -> Result<File, Fault> {
        self.open("read", OpenOptions::new().read(true))
    }

    /// The next piece of the payload from `position`, which must lie inside it.
    pub fn read(&self, position: u64) -> Result<Bytes, Fault> {
        let file = self.open_to_read()?;
        let mut piece = vec![0; (self.payload - position).min(READ_SIZE) as usize];
        file.read_exact_at(&mut piece, SPILL_HEADER + position)
            .map_err(|error| self.fault("read", error))?;
        Ok(piece.into())
    }

    pub fn read_all(&self) -> Result<Bytes, LocalFault> {
        let mut bytes = vec![0; self.payload as usize];
        let file = self.context.fail_point("stage.read").and_then(|()| File::open(&self.path));
        let read = file.and_then(|file| file.read_exact_at(&mut bytes, SPILL_HEADER));
        read.map(|()| bytes.into()).map_err(|error| self.fault("read", error))
    }

    /// A missing file is no error: the sink has renamed it into a BLOB file.
    pub fn delete(mut self) -> Result<(), LocalFault> {
        match self.context.fail_point("stage.delete").and_then(|()| fs::remove_file(&self.path)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(self.fault("delete", error))
            }
            _ => {
                self.exists = false;
                Ok(())
            }
        }
    }

    fn open(&self, verb: &str, options: &OpenOptions) -> Result<File, Fault> {
        let open = || {
            self.context.fail_point(&format!("stage.{verb}"))?;
            options.open(&self.path)
        };
        Ok(open_patiently(&self.context, open)?.map_err(|error| self.fault(verb, error))?)
    }

    fn fault(&self, verb: &str, error: io::Error) -> LocalFault {
        let action = format!("{verb} the spill file {}", self.path.display());
        LocalFault::new(
            action,
            error,
            format!("Check that disk, or choose another with {SPILL_ROOT}"),
        )
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        if !self.exists {
            return;
        }
        let path = std::mem::take(&mut self.path);
        // A failure is ignored, since the whole spill directory is removed later.
        let delete = move || drop(fs::remove_file(path));
        // A job that ends drops all its files at once. Deleting can block, so keep that off the event loop.
        let is_ending =
            self.context.token().is_cancelled() || self.context.stopping().now_or_never().is_some();
        match Handle::try_current() {
            Ok(runtime) if is_ending => drop(runtime.spawn_blocking(delete)),
            _ => delete(),
        }
    }
}

/// Repeats `open` while the process is out of descriptors.
pub(crate) fn open_patiently(
    context: &TaskContext,
    open: impl Fn() -> io::Result<File>,
) -> Result<io::Result<File>, Fault> {
    let mut shortage = Shortage::default();
    loop {
        match open() {
            Err(error) if is_out_of_descriptors(&error) => {
                std::thread::sleep(shortage.pause(error)?.min(std::time::Duration::from_millis(50)))
            }
            result => return Ok(result),
        }
        if context.token().is_cancelled() {
            return Err(Cancelled.into());
        }
    }
}
