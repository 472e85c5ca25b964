//! What a queue delivers.

use super::element::Body;
use blobflow_blob::BlobValue;

/// A row whose elements have all ended, as bodies or as NULLs.
pub struct FetchedRow<T> {
    /// As in its `Row`.
    pub ticket: T,
    /// In the order and shape of the row's values.
    pub values: Vec<BlobValue<Body>>,
    /// The size of its bodies, which is added to the queue's `Backlog`.
    pub bytes: u64,
}

/// What a queue tells its owner, from any thread.
pub enum Event<T> {
    /// Use the row, and then call `RowQueue::finish`.
    Fetched(FetchedRow<T>),
    /// A row is held back for an outage. Call `RowQueue::start_rows` to start another.
    MadeRoom,
}
