//! What a queue delivers.

use super::element::Body;
use blobflow_blob::BlobValue;

/// A row whose elements are all fetched or NULL.
pub struct FetchedRow<T> {
    /// The ticket that the caller gave the `Row`.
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
    /// A failed row is held back during a suspected outage, which frees its place. Call `RowQueue::start_rows`.
    MadeRoom,
}
