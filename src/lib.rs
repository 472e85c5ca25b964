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

mod ingest;

#[cfg(feature = "image")]
pub use blobflow_image as image;
#[cfg(feature = "kafka")]
pub use blobflow_kafka as kafka;
pub use blobflow_operators::*;
pub use blobflow_runtime as runtime;
pub use blobflow_timers as timers;
pub use ingest::{Ingest, IngestError, Summary};

/// The Arrow crates whose batches carry table rows.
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

/// What most pipelines need.
pub mod prelude {
    pub use crate::arrow::array::RecordBatch;
    pub use crate::fetch::{Fetch, Fetcher, NullPolicy};
    pub use crate::router::Router;
    pub use crate::rows::{Batches as _, Structs as _};
    pub use crate::runtime::{
        Job, JobHandle, Load, Operator, Outcome, Recovery, Saved, Sink, SinkWriter, Snapshot,
        Source, Stream, TaskContext, TaskError, async_trait,
    };
    pub use crate::sink::{BlobSink, Retention};
    pub use crate::source::{Files, Iter};
    pub use crate::storage::Storage;
    pub use crate::table::Table;
    pub use crate::timers::KeyedTimers as _;
    pub use crate::{Ingest, Summary};
}

/// Compiles the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/catalog.md")]
#[doc = include_str!("../docs/batches.md")]
#[doc = include_str!("../docs/changing-a-job.md")]
#[doc = include_str!("../docs/choosing.md")]
#[doc = include_str!("../docs/download.md")]
#[doc = include_str!("../docs/fetch-operator.md")]
#[cfg_attr(feature = "image", doc = include_str!("../docs/images.md"))]
#[cfg_attr(feature = "kafka", doc = include_str!("../docs/kafka.md"))]
#[doc = include_str!("../docs/parallel-sources.md")]
#[doc = include_str!("../docs/partitions.md")]
#[doc = include_str!("../docs/side-outputs.md")]
#[doc = include_str!("../docs/testing.md")]
#[doc = include_str!("../docs/timers.md")]
#[doc = include_str!("../docs/transforms.md")]
#[doc = include_str!("../docs/writing-operators.md")]
struct Manual;
