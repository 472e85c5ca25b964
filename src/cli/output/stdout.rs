//! Standard output for bytes, without the line buffer of the standard library.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::Arc;

use blobflow::arrow::schema::ArrowError;
use bytes::Bytes;

use crate::cli::Exit;

pub(crate) struct Stdout(Arc<File>);

impl Stdout {
    pub(crate) fn open() -> Result<Self, Exit> {
        Ok(Self(Self::file()?.into()))
    }

    pub(crate) fn file() -> Result<File, Exit> {
        Ok(io::stdout().as_fd().try_clone_to_owned().map_err(Self::fault)?.into())
    }

    /// Writes on another thread, so that a reader which has stalled does not hide a signal.
    pub(crate) async fn write(&mut self, pieces: Vec<Bytes>) -> Result<(), Exit> {
        let file = self.0.clone();
        let write = move || {
            let slices = pieces.iter().filter(|it| !it.is_empty()).map(|it| IoSlice::new(it));
            blobflow_storage::write_all_vectored(&mut &*file, slices.collect())
        };
        tokio::task::spawn_blocking(write).await.map_err(Exit::failed)?.map_err(Self::fault)
    }

    pub(crate) fn fault(error: impl Into<ArrowError>) -> Exit {
        match error.into() {
            ArrowError::IoError(_, cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                Exit::ReaderLeft
            }
            ArrowError::IoError(_, cause) => {
                Exit::failed(format!("cannot write to standard output: {cause}"))
            }
            other => Exit::failed(other),
        }
    }
}
