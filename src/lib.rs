//! Turns rows that hold URLs into an Apache Paimon table of the fetched bytes, every row exactly
//! once, on a small dataflow runtime that Rust programs can use directly.
//!
//! Three types make the main job: [`Files`](source::Files) reads the lists, a
//! [`BlobSink`](sink::BlobSink) fetches and writes, and a [`Job`](runtime::Job) runs and resumes
//! them.
//!
//! ```no_run
//! use blobflow::prelude::*;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let table = Table::new("warehouse", "images")?;
//! let job = Job::builder(table.state_dir("crawl")).name("crawl").build();
//! job.source("urls", Files::new("lists/*.parquet"))
//!     .route("spread", Router::spread_rows(), 4)
//!     .sink("images", BlobSink::new(table).fetch("url", "image").null_on_missing(true));
//! let outcome = job.start().await?.wait().await?;
//! # Ok(()) }
//! ```

#[cfg(any(feature = "shards", feature = "table"))]
mod jobs;
#[cfg(doctest)]
mod manual;
pub mod monitor;

#[cfg(feature = "fetch")]
pub use blobflow_columns::column::ColumnError;
#[cfg(feature = "disk-state")]
pub use blobflow_disk::OnDisk;
#[cfg(feature = "image")]
pub use blobflow_image as image;
#[cfg(feature = "kafka")]
pub use blobflow_kafka as kafka;
#[cfg(feature = "media")]
pub use blobflow_media as media;
#[cfg(feature = "table")]
pub use blobflow_operators::lookup;
pub use blobflow_operators::router;
#[cfg(feature = "fetch")]
pub use blobflow_operators::rows;
pub use blobflow_runtime as runtime;
pub use blobflow_timers as timers;
#[cfg(feature = "shards")]
pub use jobs::download;
#[cfg(all(feature = "shards", feature = "table"))]
pub use jobs::{curate, report, scan};
#[cfg(feature = "table")]
pub use jobs::{error::Error as IngestError, ingest::Ingest, inspect, retry};
#[cfg(any(feature = "shards", feature = "table"))]
pub use jobs::{
    error::Error,
    progress::Progress,
    recipes::built_in_transform,
    summary::{RetryCounts, SampleCounts, Summary, by_count},
};

/// The Arrow crates whose batches carry table rows.
#[cfg(feature = "fetch")]
pub mod arrow {
    pub use arrow_array as array;
    pub use arrow_schema as schema;

    /// The kernels that filter, reorder and join batches.
    pub mod compute {
        pub use arrow_ord::cmp;
        pub use arrow_select::concat::concat_batches;
        pub use arrow_select::filter::{filter, filter_record_batch};
        pub use arrow_select::take::{take, take_record_batch};
    }
}

/// Paimon's `.blob` files and BLOB descriptors.
#[cfg(feature = "fetch")]
pub mod blob {
    pub use blobflow_blob::{
        BlobError, BlobFileReader, BlobFileWriter, BlobValue, Descriptor, Layout,
    };
}

/// Samples as WebDataset shards, Parquet or plain files. Start at [`ShardSink`](export::ShardSink).
#[cfg(feature = "shards")]
pub mod export {
    pub use blobflow_shards::{ExportError, FileSink, OutputFormat, Sample, ShardSink, TarSink};

    #[cfg(feature = "table")]
    pub use crate::jobs::export::{Export, Parts};
}

/// Fetching and transforming the bytes behind URLs. Start at [`Fetcher`](fetch::Fetcher).
#[cfg(feature = "fetch")]
pub mod fetch {
    pub use blobflow_fetch::{
        BodyReader, ByteRange, ByteStream, Fetch, FetchError, Fetcher, FetcherBuilder, LinkError,
        LocalFault, NullPolicy, Opener, Reason, Rejection, RepeatedBody, SettingError, StreamError,
        Transform, TransformInput, Transformed,
    };
}

/// Writing rows, and the bytes that they point to, into a table, or plain rows into a folder. Start
/// at [`BlobSink`](sink::BlobSink) or [`FolderSink`](sink::FolderSink).
#[cfg(feature = "fetch")]
pub mod sink {
    pub use blobflow_fetch::Detail;
    #[cfg(feature = "shards")]
    pub use blobflow_operators::FolderSink;
    #[cfg(feature = "table")]
    pub use blobflow_operators::sink::{
        BlobSink, Overlay, OverlayError, Retention, SinkError, Staging, TimeUnit,
    };
}

/// Where a job's records come from: lists, a table, or anything iterable. Each source resumes from
/// a checkpoint.
pub mod source {
    #[cfg(feature = "fetch")]
    pub use blobflow_lists::{
        ExistingValues, Files, FilterError, Format, ListError, RowFilter, ValueBatches,
    };
    pub use blobflow_operators::source::*;
}

/// The settings of object stores.
#[cfg(feature = "fetch")]
pub mod storage {
    pub use blobflow_storage::{Storage, StorageError};
}

/// Where a Paimon table is.
#[cfg(feature = "table")]
pub mod table {
    pub use blobflow_table::{RestCatalog, Table, TableError};
}

/// Tests of nodes and pipelines.
///
/// A [`Harness`](testing::Harness) runs an operator alone, [`Conformance`](testing::Conformance)
/// checks a source or a sink, and an [`Origin`](testing::Origin) is a loopback server that
/// misbehaves. The fetcher's [fail points](testing::FailPoints) are `stage.create`, `stage.write`,
/// `stage.read`, `stage.close`, `stage.delete` and `source.close`.
#[cfg(feature = "testing")]
pub mod testing {
    #[cfg(feature = "fetch")]
    pub use blobflow_fetch::testing::*;
    pub use blobflow_testkit::*;
}

/// Keeps a table small and quick to read, and takes rows down.
#[cfg(feature = "table")]
pub mod upkeep {
    pub use blobflow_table::{Compact, Compaction, Expire, Expiry, Hold, tidy};

    pub use crate::jobs::erase::{Erase, Erasure, Purge};
    pub use crate::jobs::error::Error as EraseError;
}

/// What most pipelines need.
pub mod prelude {
    #[cfg(any(feature = "shards", feature = "table"))]
    pub use crate::Summary;
    pub use crate::router::Router;
    pub use crate::runtime::{
        Job, JobHandle, Load, Operator, Outcome, Recovery, Saved, Side, Sink, SinkWriter, Snapshot,
        Source, Stream, TaskContext, TaskError, async_trait,
    };
    #[cfg(feature = "shards")]
    pub use crate::sink::FolderSink;
    pub use crate::source::Iter;
    pub use crate::timers::{AddWatermarks as _, KeyedTimers as _, Watermarks, Within};
    #[cfg(feature = "table")]
    pub use crate::{
        Ingest,
        sink::{BlobSink, Retention},
        table::Table,
    };
    #[cfg(feature = "fetch")]
    pub use crate::{
        arrow::array::RecordBatch,
        fetch::{Fetch, Fetcher, NullPolicy},
        rows::{Batches as _, Structs as _},
        source::Files,
        storage::Storage,
    };
}
