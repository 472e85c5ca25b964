//! Working on Arrow batches in a pipeline.
//!
//! [`Batches`] adds its methods to a stream of batches.
//!
//! ```
//! use arrow_array::RecordBatch;
//! use blobflow_operators::rows::Batches;
//! use blobflow_runtime::Stream;
//! # fn classify(rows: &RecordBatch) -> RecordBatch { rows.clone() }
//!
//! fn classified(rows: Stream<RecordBatch>) -> Stream<RecordBatch> {
//!     rows.chunks(8).map_blocking("classify", 4, |rows| Ok(classify(&rows)))
//! }
//! ```

mod chunk;

use arrow_array::RecordBatch;
use blobflow_runtime::Stream;

pub use self::chunk::Chunk;

/// Methods for a stream of Arrow batches.
pub trait Batches {
    /// Cuts each batch into chunks of at most `rows` rows, without copying.
    ///
    /// A checkpoint can save a [`Chunk`], so [`Stream::map_blocking`] and [`Stream::map_async`] take
    /// it. Choose `rows` so that one call is short: a stop waits for a blocking call that has begun.
    fn chunks(self, rows: usize) -> Stream<Chunk>;
}

impl Batches for Stream<RecordBatch> {
    fn chunks(self, rows: usize) -> Stream<Chunk> {
        let most = rows.max(1);
        self.flat_map(move |batch| {
            let starts = (0..batch.num_rows()).step_by(most);
            starts.map(move |at| Chunk::from(batch.slice(at, most.min(batch.num_rows() - at))))
        })
    }
}
