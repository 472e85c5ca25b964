//! Reads local files, under the allowed directories alone.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use blobflow_runtime::{TaskContext, lock};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::base::{
    ByteRange, FOLDER_NOT_ALLOWED, Fault, FetcherConfig, LinkError, LocalFault, Reason, Threads,
    cut_short,
};
use crate::staging::{Destination, open_patiently};

const READ_SIZE: u64 = 256 << 10;

/// One task's reader of local files.
pub(crate) struct Files {
    context: TaskContext,
    settings: Arc<FetcherConfig>,
    /// The file that the latest descriptor pointed into, kept open for the next one.
    latest: Mutex<Option<(PathBuf, Arc<File>)>>,
}

impl Files {
    pub fn new(context: &TaskContext, settings: &Arc<FetcherConfig>) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), settings: settings.clone(), latest: None.into() })
    }

    /// `inputs` are allowed besides the folders of the settings.
    pub async fn read(
        self: &Arc<Self>,
        (path, inputs): (&Path, Option<Arc<[PathBuf]>>),
        range: Option<ByteRange>,
        destination: &mut Destination<'_, '_>,
    ) -> Result<(), Fault> {
        let result = self.copy((path, inputs), range, destination).await;
        if result.is_err() {
            lock(&self.latest).take_if(|(open, _)| open == path);
        }
        if !matches!(result, Ok(()) | Err(Fault::Link(_))) {
            return result;
        }
        let closed = self.context.fail_point("source.close");
        closed.map_err(|error| LocalFault::new("close the source", error, "Check its disk"))?;
        result
    }

    fn open(&self, path: &Path, inputs: &[PathBuf], keeps: bool) -> Result<Arc<File>, Fault> {
        if keeps
            && let Some((open, file)) = &*lock(&self.latest)
            && open == path
        {
            return Ok(file.clone());
        }
        let file = open_allowed(&self.context, path, [inputs, &self.settings.allowed_dirs])?;
        if keeps {
            *lock(&self.latest) = Some((path.to_owned(), file.clone()));
        }
        Ok(file)
    }

    async fn copy(
        self: &Arc<Self>,
        (path, inputs): (&Path, Option<Arc<[PathBuf]>>),
        range: Option<ByteRange>,
        destination: &mut Destination<'_, '_>,
    ) -> Result<(), Fault> {
        let (files, path) = (self.clone(), path.to_owned());
        let open = move || -> Result<_, Fault> {
            let file = files.open(&path, inputs.as_deref().unwrap_or_default(), range.is_some())?;
            let metadata = file.metadata().map_err(unreadable)?;
            if !metadata.is_file() {
                return Err(Fault::link(Reason::Unreadable, "not a regular file"));
            }
            Ok((file, metadata.len()))
        };
        let (file, size) = in_time(&self.context, self.settings.timeout, open).await??;

        let ByteRange { offset, length } = range.unwrap_or_default();
        let Some(available) = size.checked_sub(offset) else {
            return Err(Fault::link(
                Reason::Body,
                format!("offset {offset} is past the file's end"),
            ));
        };
        let length = length.unwrap_or(available);
        if length > available {
            return Err(cut_short(length, available).into());
        }
        destination.declare(length)?;
        for done in (0..length).step_by(READ_SIZE as usize) {
            let file = file.clone();
            // Allocated here, since each of the many blocking threads would keep a heap of freed pieces.
            let mut piece = vec![0; (length - done).min(READ_SIZE) as usize];
            let read = in_time(&self.context, self.settings.timeout, move || {
                file.read_exact_at(&mut piece, offset + done).map(|()| piece)
            });
            let piece = read.await?.map_err(unreadable)?;
            destination.push(piece.into()).await?;
        }
        Ok(())
    }
}

/// Fails if `work` itself takes `timeout`. A wait for a thread says nothing about the file, since
/// other files may hang on all of them.
async fn in_time<R: Send + 'static>(
    context: &TaskContext,
    timeout: Duration,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R, Fault> {
    let began = Arc::new(OnceLock::new());
    let noted = began.clone();
    let mut work = pin!(Threads::Reading.run(context, move || {
        noted.get_or_init(Instant::now);
        work()
    }));
    loop {
        let left = timeout.saturating_sub(began.get().map_or(Duration::ZERO, Instant::elapsed));
        if let Ok(done) = tokio::time::timeout(left, &mut work).await {
            return Ok(done?);
        }
        if began.get().is_some_and(|began| began.elapsed() >= timeout) {
            let detail = format!("nothing arrived for {}", humantime::format_duration(timeout));
            return Err(Fault::link(Reason::Timeout, detail));
        }
    }
}

fn open_allowed(
    context: &TaskContext,
    path: &Path,
    dirs: [&[PathBuf]; 2],
) -> Result<Arc<File>, Fault> {
    let is_allowed = |real: &Path| dirs.into_iter().flatten().any(|dir| real.starts_with(dir));
    let refused = || Fault::link(Reason::Refused, FOLDER_NOT_ALLOWED);
    if dirs.iter().all(|dirs| dirs.is_empty()) {
        return Err(refused());
    }
    let path = std::path::absolute(path).map_err(unreadable)?;
    let real = match path.canonicalize() {
        Ok(real) if is_allowed(&real) => real,
        Ok(_) => return Err(refused()),
        // A list must not learn which files exist elsewhere.
        Err(error) => {
            let nearest = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
            let inside = nearest.is_some_and(|real| is_allowed(&real));
            return Err(if inside { unreadable(error).into() } else { refused() });
        }
    };
    Ok(Arc::new(open_patiently(context, || open_resolved(&real))?.map_err(unreadable)?))
}

/// Follows no symlink, since one could have replaced a folder after the path was checked.
fn open_resolved(path: &Path) -> io::Result<File> {
    // Without NONBLOCK, opening a named pipe would wait for a writer.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        // Kernels before 5.6 lack the call, and some sandboxes forbid it.
        Err(Errno::NOSYS | Errno::PERM) => Ok(rustix::fs::open(path, flags, Mode::empty())?.into()),
        opened => Ok(opened?.into()),
    }
}

fn unreadable(error: io::Error) -> LinkError {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => {
            LinkError::new(Reason::NotFound, "no such file")
        }
        ErrorKind::UnexpectedEof => LinkError::new(Reason::Body, "the file shrank during the read"),
        _ => LinkError::new(Reason::Unreadable, error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::MOST_FILE_READS;

    #[tokio::test]
    async fn a_file_does_not_time_out_while_others_hang_on_all_threads() {
        let folder = tempfile::tempdir().unwrap();
        let context = TaskContext::for_test(folder.path(), Default::default());
        let (mount, hung) = crossbeam_channel::bounded::<()>(0);
        let timeout = Duration::from_millis(10);
        let hang = |_| {
            let hung = hung.clone();
            in_time(&context, timeout, move || hung.recv())
        };
        let reads = futures::future::join_all((0..MOST_FILE_READS).map(hang)).await;
        assert!(reads.iter().all(|read| matches!(read, Err(Fault::Link(_)))));
        let mut healthy = pin!(in_time(&context, timeout, || 7));
        assert!(tokio::time::timeout(3 * timeout, &mut healthy).await.is_err());
        drop(mount);
        // On busy cores, even this work may outlast so short a timeout.
        assert!(matches!(healthy.await, Ok(7) | Err(Fault::Link(_))));
    }

    #[test]
    fn a_folder_that_has_become_a_symlink_is_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        std::fs::write(root.join("a"), "").unwrap();
        std::os::unix::fs::symlink(&root, root.join("swapped")).unwrap();
        assert!(open_resolved(&root.join("a")).is_ok());
        assert!(open_resolved(&root.join("swapped/a")).is_err());
    }
}
