//! blobflow's sources, routers and sinks, put together from its other crates.
//!
//! [`Files`](source::Files) reads lists, a [`Router`](router::Router) deals their rows to tasks, and
//! a [`BlobSink`](sink::BlobSink) fetches and commits them. Everything here uses only the runtime's
//! public API, as any user's operator would.
//!
//! ```no_run
//! use blobflow_operators::{router::Router, sink::BlobSink, source::Files, table::Table};
//! use blobflow_runtime::Job;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let table = Table::new("warehouse", "images")?;
//! let job = Job::builder(table.state_dir("crawl")).name("crawl").build();
//! job.source("urls", Files::new("lists/*.parquet"))
//!     .route("spread", Router::spread_rows(), 4)
//!     .sink("images", BlobSink::new(table).fetch("url", "image"));
//! job.start().await?.wait().await?;
//! # Ok(()) }
//! ```

pub mod download;
pub mod export;
pub mod inspect;
pub mod lookup;
pub mod report;
pub mod retry;
pub mod router;
pub mod rows;
pub mod sink;
pub mod source;
pub mod upkeep;

pub use blobflow_columns::column::ColumnError;
/// The earlier name of [`retry`].
pub use retry as mend;

/// Paimon's `.blob` files and BLOB descriptors. [`blobflow_blob`] has the format and an example.
pub mod blob {
    pub use blobflow_blob::{
        BlobError, BlobFileReader, BlobFileWriter, BlobValue, Descriptor, Layout,
    };
}

/// Fetching and transforming the bytes behind URLs. Start at [`Fetcher`](fetch::Fetcher).
pub mod fetch {
    pub use blobflow_fetch::{
        ByteRange, ByteStream, Fetch, FetchError, Fetcher, FetcherBuilder, LinkError, LocalFault,
        NullPolicy, Opener, Reason, Rejection, SettingError, StreamError, Transform,
        TransformInput, Transformed,
    };
}

/// Tests of nodes and pipelines.
///
/// A [`Harness`](testing::Harness) runs an operator alone, [`Conformance`](testing::Conformance)
/// checks a source or a sink, and an [`Origin`](testing::Origin) is a loopback server that
/// misbehaves. The fetcher's [fail points](testing::FailPoints) are `stage.create`, `stage.write`,
/// `stage.read`, `stage.close`, `stage.delete` and `source.close`.
#[cfg(feature = "testing")]
pub mod testing {
    pub use blobflow_fetch::testing::*;
    pub use blobflow_testkit::*;
}

/// The settings of object stores.
pub mod storage {
    pub use blobflow_storage::{Storage, StorageError};
}

/// Where a Paimon table is.
pub mod table {
    pub use blobflow_table::{RestCatalog, Table, TableError};
}
