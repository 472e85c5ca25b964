//! Writes rows and the bytes that they point to into a Paimon table, exactly once.
//!
//! ```text
//! router ─▶ writer ─▶ RowQueue ─▶ appender thread ─▶ .blob files ─┐
//!   ▲         └─ pending rows ───────────────────▶ Parquet files ─┴─▶ committer
//!   └──────────────────────── route table ◀───────────────────────────────┘
//! ```
//!
//! Each folder uses only those before it: `base`, `plan`, `destination`, `routing`, `files`, `keep`,
//! `write`, `builder`.

mod base;
mod builder;
mod committer;
mod destination;
mod files;
mod keep;
mod plan;
mod routine;
mod routing;
mod takedowns;
mod write;

pub use base::error::SinkError;
pub use base::overlay::{Overlay, OverlayError};
pub use base::retention::{Retention, TimeUnit};
pub use base::settings::Staging;
pub use builder::BlobSink;

// What the jobs that change or inspect a table's rows share with the sink.
#[doc(hidden)]
pub use self::{
    files::copy::Piece,
    files::patch::{Patch, Patcher},
    files::segment::Written,
    plan::definition::{judge_by_table, record_of},
    takedowns::{TakedownWatch, follow_takedowns},
    write::writer::saved_rows,
};
