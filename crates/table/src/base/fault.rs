//! Extracts the storage's one-line message from the `paimon` crate's errors, which print whole
//! structs.

use std::error::Error;
use std::io;

use blobflow_runtime::BoxError;
use blobflow_storage::describe;
use rustix::io::Errno;

use crate::TableError;

/// A failure to reach a file, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct StorageFault {
    message: String,
    /// Whether the file itself is missing or unreadable, so that any reader would fail.
    is_damage: bool,
    is_full: bool,
}

impl StorageFault {
    fn of(error: &opendal::Error) -> Self {
        let local = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        let is_damage = error.kind() == opendal::ErrorKind::NotFound
            || local.is_some_and(|it| {
                it.kind() == io::ErrorKind::UnexpectedEof
                    || Errno::from_io_error(it) == Some(Errno::IO)
            });
        let is_full = local.is_some_and(|it| {
            matches!(it.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        });
        let message = local.map_or_else(|| describe(error), ToString::to_string);
        Self { message, is_damage, is_full }
    }
}

/// Says that the file `name` is not as it was written.
pub(crate) fn damaged(name: &str) -> BoxError {
    format!("{name} is damaged, and must be restored").into()
}

/// An error and its chain of causes, including those that `source` skips.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        use paimon::Error::{DataInvalid, IoUnexpected, ParquetDataUnexpected, UnexpectedError};
        match (error.downcast_ref::<paimon::Error>(), error.downcast_ref::<io::Error>()) {
            (Some(UnexpectedError { source, .. } | DataInvalid { source, .. }), _) => {
                source.as_deref().map(|it| it as _)
            }
            (Some(IoUnexpected { source, .. }), _) => Some(&**source as _),
            (Some(ParquetDataUnexpected { source, .. }), _) => Some(&**source as _),
            (_, Some(io)) => io.get_ref().map(|it| it as _),
            _ => error.source(),
        }
    })
}

/// The error "cannot ACTION the table at LOCATION".
pub(crate) fn of_table(action: &'static str, location: &str, cause: BoxError) -> TableError {
    TableError::Storage { action, table: location.to_owned(), cause: concise(cause) }
}

pub(crate) fn concise(cause: BoxError) -> BoxError {
    let cause = match cause.downcast::<TableError>().map(|error| *error) {
        Ok(TableError::Storage { cause, .. }) => return cause,
        Ok(other) => other.into(),
        Err(cause) => cause,
    };
    if let Some(paimon::Error::SnapshotNotExist { snapshot_id }) = cause.downcast_ref() {
        let remedy = "restore it. Or delete snapshot/LATEST, which gives up that commit's rows \
                      until a job with a new name writes them again";
        return format!("snapshot/snapshot-{snapshot_id} is gone; {remedy}").into();
    }
    let fault = causes(&*cause).find_map(|it| it.downcast_ref()).map(StorageFault::of);
    fault.map(BoxError::from).or_else(|| flattened_source(&*cause).map(Into::into)).unwrap_or(cause)
}

/// The bare message. The crate's Parquet writer keeps its cause only as text, at the end of that.
fn flattened_source(error: &(dyn Error + 'static)) -> Option<String> {
    let paimon::Error::DataInvalid { message, source: None } = error.downcast_ref()? else {
        return None;
    };
    Some(message.rsplit(", source: ").next()?.to_owned())
}

/// Whether the fault lies with this machine or the way to the store, and says nothing about a file.
pub fn is_local(error: &(dyn Error + 'static)) -> bool {
    causes(error).any(|cause| match cause.downcast_ref() {
        Some(error) => !StorageFault::of(error).is_damage,
        None => cause.downcast_ref::<StorageFault>().is_some_and(|it| !it.is_damage),
    })
}

/// Whether a write failed because the disk or the quota is full.
pub(crate) fn is_full(error: &BoxError) -> bool {
    let Some(TableError::Storage { cause, .. }) = error.downcast_ref() else { return false };
    cause.downcast_ref::<StorageFault>().is_some_and(|fault| fault.is_full)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_one_line_and_no_damage() {
        let wrapped =
            |errno: Errno| paimon::Error::from(opendal::raw::new_std_io_error(errno.into()));
        let full = concise(wrapped(Errno::NOSPC).into());
        assert_eq!(full.to_string(), "No space left on device (os error 28)");
        let cause = opendal::raw::new_std_io_error(Errno::NOSPC.into());
        let message = format!("Failed to close parquet writer: {cause}");
        let flattened = concise(paimon::Error::DataInvalid { message, source: None }.into());
        assert_eq!(flattened.to_string(), full.to_string());
        assert!(is_local(&*full) && is_local(&wrapped(Errno::MFILE)));
        assert!(!is_local(&wrapped(Errno::NOENT)) && !is_local(&wrapped(Errno::IO)));
    }
}
