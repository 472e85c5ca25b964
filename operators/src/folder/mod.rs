//! A sink that writes structs or batches as JSON Lines or Parquet files, exactly once.
//!
//! Each task appends to a hidden draft, which stays open across checkpoints until it is large or old
//! enough. The commit then gives it a name that follows from the job, the epoch and its place in the
//! commit, so a repeated commit finds its own files.
//!
//! Each module uses only those before it: `encode`, `part`, `names`, `writer`, `committer`.

mod committer;
mod encode;
mod names;
mod part;
mod writer;

use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_runtime::{IntoSink, Stream};
use blobflow_storage::Storage;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::committer::Committer;
use self::encode::{Encode, Encoded};
use self::writer::Rolling;
use crate::rows::{StructColumns, StructError};

/// Writes your own structs or Arrow batches into a folder, as JSON Lines or Parquet, exactly once.
///
/// ```
/// use blobflow::prelude::*;
///
/// #[derive(Clone, serde::Serialize)]
/// struct Click {
///     user: u32,
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let scratch = tempfile::tempdir()?;
/// # let (state, clicks) = (scratch.path().join("state"), scratch.path().join("clicks"));
/// let job = Job::builder(state).build();
/// job.source("users", Iter::new(0..3))
///     .map(|user| Click { user })
///     .sink("out", FolderSink::json_lines(clicks));
/// job.start().await?.wait().await?;
/// # Ok(()) }
/// ```
///
/// The folder is local, or a URL such as `s3://bucket/clicks`. A file is named like
/// `part-00000012-000-3f2a9c0d1b7e6a54.jsonl`: the epoch, its place in that commit, and a tag for
/// this job and sink, so several can share a folder. It appears whole, after its checkpoint is
/// stored, and never changes. All the sink's other files have names that start with a dot.
///
/// Each task ends its file at a [size](Self::roll_at) or an [age](Self::roll_after), when the
/// columns of its Parquet rows change, and when the job stops, resumes or finishes.
///
/// The job fails at its start if the folder holds later commits than its state, or those of a job
/// with the same name whose state was lost.
///
/// It keeps the counters `written.rows`, `committed.rows` and `committed.files`.
///
/// `F` stands for the format and the kind of record, and is always inferred. To return this sink from
/// a function, write `impl IntoSink<T>`.
#[must_use]
pub struct FolderSink<F> {
    location: PathBuf,
    storage: Storage,
    rolling: Rolling,
    format: PhantomData<fn() -> F>,
}

// These tell the four `IntoSink`s apart, which would otherwise overlap.
pub struct JsonLines<Records>(Records);
pub struct Parquet<Records>(Records);
pub struct OfStructs;
pub struct OfBatches;

impl<Records> FolderSink<JsonLines<Records>> {
    /// Writes a line for each row of a batch, or for each value of any type that serde can write.
    /// A `SystemTime` or a timestamp becomes RFC 3339 text.
    pub fn json_lines(folder: impl Into<PathBuf>) -> Self {
        Self::at(folder.into())
    }
}

impl<Records> FolderSink<Parquet<Records>> {
    /// Writes Parquet with zstd. Structs get the columns of [`schema_of`](crate::rows::schema_of).
    pub fn parquet(folder: impl Into<PathBuf>) -> Self {
        Self::at(folder.into())
    }
}

impl<F> FolderSink<F> {
    fn at(location: PathBuf) -> Self {
        let rolling = Rolling { bytes: 128 << 20, age: Duration::from_secs(60) };
        Self { location, storage: Storage::default(), rolling, format: PhantomData }
    }

    /// The endpoint and credentials for a bucket. The default takes them from the environment.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// Ends a file with the row that takes it to this many bytes. The default is 128 MiB. Parquet
    /// rows count at their size in memory, so those files come out smaller.
    pub fn roll_at(mut self, bytes: u64) -> Self {
        self.rolling.bytes = bytes;
        self
    }

    /// Publishes a file at the first checkpoint after its first row has reached this age. The
    /// default is a minute. With zero, each checkpoint publishes all rows so far.
    pub fn roll_after(mut self, age: Duration) -> Self {
        self.rolling.age = age;
        self
    }

    fn end<T: Send + 'static>(
        self,
        name: &str,
        stream: Stream<T>,
        encode: Result<Encode<T>, StructError>,
    ) {
        stream.sink(name, Committer::new(self.location, self.storage, self.rolling, encode));
    }
}

impl<T: Serialize + Send + 'static> IntoSink<T> for FolderSink<JsonLines<OfStructs>> {
    fn connect(self, name: &str, stream: Stream<T>) {
        self.end(name, stream, Ok(Arc::new(|all| encode::lines_of_values(&all))));
    }
}

impl IntoSink<RecordBatch> for FolderSink<JsonLines<OfBatches>> {
    fn connect(self, name: &str, stream: Stream<RecordBatch>) {
        self.end(name, stream, Ok(Arc::new(|all| encode::lines_of_batches(&all))));
    }
}

impl<T: Serialize + DeserializeOwned + Send + 'static> IntoSink<T>
    for FolderSink<Parquet<OfStructs>>
{
    fn connect(self, name: &str, stream: Stream<T>) {
        let encode = |columns: StructColumns| -> Encode<T> {
            Arc::new(move |all| Ok(Encoded::Batches(vec![columns.to_batch(&all)?])))
        };
        self.end(name, stream, StructColumns::of::<T>().map(encode));
    }
}

impl IntoSink<RecordBatch> for FolderSink<Parquet<OfBatches>> {
    fn connect(self, name: &str, stream: Stream<RecordBatch>) {
        self.end(name, stream, Ok(Arc::new(|all| Ok(Encoded::Batches(all)))));
    }
}
