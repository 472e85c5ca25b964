//! opendal's errors as `io::Error`s and as one line of text.

use std::error::Error as _;
use std::io;

use opendal::{Error, ErrorKind};

use super::client::Failure;

pub(crate) const NO_CREDENTIALS: &str = "found no credentials (set AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY, or the storage option instance_metadata=true or skip_signature=true)";

/// An error caused by our settings or our machine. It must not be recorded as a dead link.
pub(crate) fn local_fault(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::ConfigInvalid, message)
}

/// Converts an opendal error. One caused by our settings or our machine gets the kind
/// `InvalidInput`.
pub fn io_error(error: Error) -> io::Error {
    let failure = error.source().and_then(|cause| cause.downcast_ref::<Failure>());
    let kind = match (error.kind(), failure) {
        (ErrorKind::NotFound, _) => io::ErrorKind::NotFound,
        (ErrorKind::PermissionDenied, _) => io::ErrorKind::PermissionDenied,
        (ErrorKind::ConfigInvalid, _) | (_, Some(Failure::Local(_))) => io::ErrorKind::InvalidInput,
        (_, Some(Failure::Silence(_))) => io::ErrorKind::TimedOut,
        _ if lacks_credentials(&error) => io::ErrorKind::InvalidInput,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, describe(&error))
}

/// Detects missing credentials for the services whose requests opendal signs (all but S3). opendal
/// has no error kind for this, so we match its message.
fn lacks_credentials(error: &Error) -> bool {
    error.message() == "signing http request"
}

/// Describes an error in one line. opendal's own message includes the whole response.
pub fn describe(error: &Error) -> String {
    match error.source() {
        _ if lacks_credentials(error) => NO_CREDENTIALS.to_owned(),
        Some(cause) => format!("{}: {}", error.message(), root_cause(cause)),
        None if error.message().is_empty() => format!("the store answered {}", error.kind()),
        None => {
            let field = |name| Some(error.message().split_once(name)?.1.split_once("\", ")?.0);
            let reply = field("code: \"").zip(field("message: \""));
            reply.map_or(error.message().to_owned(), |(code, text)| format!("{code}: {text}"))
        }
    }
}

/// The innermost cause, which is the one that says what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&it| it.source()).last().unwrap_or(error).to_string()
}
