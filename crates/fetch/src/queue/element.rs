//! One URL, descriptor or inline value of a row, before and after its fetch.

use blobflow_blob::ErrorLine;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::fetcher::{Location, taken_down};
use crate::base::{LinkError, Reason};
use crate::staging::{Staged, Values};
use crate::transform::Call;

/// Something to fetch.
pub struct Element {
    /// Where its bytes are.
    pub location: Location,
    /// Its position or key in a collection, as the error column shows it.
    pub label: Option<Box<str>>,
    pub(crate) digest: Option<Box<str>>,
    pub(crate) transform: Option<Box<Call>>,
    /// Whether its row has been taken down. `None` if the dataset has no takedowns.
    pub(crate) is_erased: Option<bool>,
}

impl Element {
    pub(crate) fn new(location: Location, label: Option<Box<str>>) -> Self {
        Self { location, label, digest: None, transform: None, is_erased: None }
    }

    /// Makes a body without this hash, in hex or base64, a fetch failure, unless it has one already.
    /// A blank one is not checked.
    pub(crate) fn expect_digest(&mut self, text: Option<&str>) {
        let digest = || text.map(str::trim).filter(|it| !it.is_empty()).map(Box::from);
        self.digest = self.digest.take().or_else(digest);
    }

    /// How its column's errors tell of `error`.
    pub(crate) fn failure(&self, error: &LinkError) -> Failure {
        Failure::new(self.label.as_deref(), error)
    }

    /// Its result, if that needs no fetch. Inline bytes pass straight through, unless they are to be
    /// transformed or checked.
    pub(crate) fn settled(&self) -> Option<Body> {
        match &self.location {
            Location::Inline(bytes) if self.transform.is_none() && self.is_erased.is_none() => {
                Some(Body::Inline(bytes.clone()))
            }
            Location::Failed(error) if self.is_erased != Some(true) => {
                Some(Body::Null(self.failure(error)))
            }
            _ => None,
        }
    }
}

/// The result of fetching one element: its bytes, or a NULL that the policy allows.
pub enum Body {
    /// Bytes that were in the row.
    Inline(Bytes),
    /// A whole body, in memory or in a spill file.
    Staged(Staged),
    /// A body that is still downloading. The first channel gives its chunks, and the second then says
    /// whether it failed and is NULL. If the second closes instead, the fetch has failed the task.
    Streamed(mpsc::Receiver<Bytes>, oneshot::Receiver<Option<Failure>>),
    /// A dead link or a filtered body.
    Null(Failure),
}

impl Body {
    /// The values that a transform gave for its columns. `None` if it is NULL.
    pub fn values(&self) -> Option<&Values> {
        let Self::Staged(staged) = self else { return None };
        Some(staged.values())
    }

    /// Drops its bytes, because its row has been taken down.
    pub fn erase(&mut self) {
        *self = Self::Null(Failure::new(None, &taken_down()));
    }

    /// The bytes that it holds now.
    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Staged(staged) => staged.len(),
            Self::Streamed(..) | Self::Null(_) => 0,
        }
    }
}

/// Why an element is NULL.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The class of the failure.
    pub reason: Reason,
    line: String,
}

impl Failure {
    pub(crate) fn new(label: Option<&str>, error: &LinkError) -> Self {
        Self { reason: error.reason(), line: ErrorLine::format(label, error) }
    }

    /// An error column's value: one line for each failed element.
    pub fn describe(failures: &[Self]) -> Option<String> {
        let lines: Vec<_> = failures.iter().map(|failure| failure.line.as_str()).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}
