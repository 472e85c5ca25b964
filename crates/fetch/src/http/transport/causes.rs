//! Looks through the errors that an error wraps.

use std::error::Error;
use std::io;

use crate::base::BoxError;

/// An error and its chain of causes. `io::Error::source` would skip the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

pub(crate) fn find<T: Error + 'static>(error: &BoxError) -> impl Iterator<Item = &T> {
    causes(&**error).filter_map(|cause| cause.downcast_ref())
}

pub(crate) fn root_cause(error: &BoxError) -> String {
    causes(&**error).last().map(ToString::to_string).unwrap_or_default()
}
