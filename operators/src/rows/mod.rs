//! Working on Arrow batches in a pipeline.
//!
//! [`Batches`] adds its methods to a stream of batches, and [`Structs`] to a stream of your own
//! structs.
//!
//! ```
//! use arrow_array::RecordBatch;
//! use blobflow::rows::Batches;
//! use blobflow::runtime::Stream;
//! # fn classify(rows: &RecordBatch) -> RecordBatch { rows.clone() }
//!
//! fn classified(rows: Stream<RecordBatch>) -> Stream<RecordBatch> {
//!     rows.chunks(8).map_blocking("classify", 4, |rows| Ok(classify(&rows)))
//! }
//! ```

mod chunk;
mod reshape;
mod structs;

use arrow_array::RecordBatch;
use blobflow_runtime::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::chunk::Chunk;
#[cfg(feature = "folder")]
pub(crate) use self::chunk::with_own_values;
#[cfg(feature = "table")]
pub(crate) use self::reshape::reshape;
#[cfg(feature = "folder")]
pub(crate) use self::reshape::{NANOS, SECONDS};
pub(crate) use self::structs::StructColumns;
pub use self::structs::{StructError, schema_of};

/// Methods for a stream of Arrow batches.
pub trait Batches {
    /// Cuts each batch into chunks of at most `rows` rows, without copying.
    ///
    /// A checkpoint can save a [`Chunk`], so [`Stream::map_blocking`] and [`Stream::map_async`] take
    /// it. Choose `rows` so that one call is short: a stop waits for a blocking call that has begun.
    fn chunks(self, rows: usize) -> Stream<Chunk>;

    /// Reads each row as a `T`, by the columns' names. Columns that `T` lacks are left out. A row
    /// that does not fit fails the job with a [`StructError`].
    ///
    /// A `Vec<u8>` takes bytes, and a `SystemTime` a timestamp of any unit from 1970 on. One without
    /// a zone is taken to be in UTC.
    fn into_structs<T: DeserializeOwned + Send + 'static>(self) -> Stream<T>;
}

impl Batches for Stream<RecordBatch> {
    fn chunks(self, rows: usize) -> Stream<Chunk> {
        let most = rows.max(1);
        self.flat_map(move |batch| {
            let starts = (0..batch.num_rows()).step_by(most);
            starts.map(move |at| Chunk::from(batch.slice(at, most.min(batch.num_rows() - at))))
        })
    }

    fn into_structs<T: DeserializeOwned + Send + 'static>(self) -> Stream<T> {
        // A type that gives no columns, such as a JSON value, can still be read.
        let columns = StructColumns::of::<T>().unwrap_or_default();
        self.map_batches(move |batches| {
            let mut all = Vec::new();
            for rows in batches {
                all.append(&mut columns.to_structs(rows)?);
            }
            Ok(all)
        })
    }
}

/// Methods for a stream of structs that derive `Serialize` and `Deserialize`.
///
/// ```
/// use arrow_array::RecordBatch;
/// use blobflow::rows::{Batches, StructError, Structs};
/// use blobflow::runtime::Stream;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Link {
///     url: String,
/// }
///
/// fn secure_only(rows: Stream<RecordBatch>) -> Result<Stream<RecordBatch>, StructError> {
///     rows.into_structs::<Link>().filter(|link| link.url.starts_with("https:")).into_batches()
/// }
/// ```
pub trait Structs {
    /// Makes each struct a row, with the columns of [`schema_of`].
    fn into_batches(self) -> Result<Stream<RecordBatch>, StructError>;
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Structs for Stream<T> {
    fn into_batches(self) -> Result<Stream<RecordBatch>, StructError> {
        let columns = StructColumns::of::<T>()?;
        Ok(self.map_batches(move |all| Ok(vec![columns.to_batch(&all)?])))
    }
}

/// Adds a last column, which has no NULLs.
#[cfg(feature = "table")]
pub(crate) fn with_column(
    rows: RecordBatch,
    name: &str,
    values: impl arrow_array::Array + 'static,
) -> Result<RecordBatch, arrow_schema::ArrowError> {
    let (schema, mut columns, _) = rows.into_parts();
    let mut fields = schema.fields().to_vec();
    fields.push(arrow_schema::Field::new(name, values.data_type().clone(), false).into());
    columns.push(std::sync::Arc::new(values));
    RecordBatch::try_new(arrow_schema::Schema::new(fields).into(), columns)
}
