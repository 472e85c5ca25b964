//! Writes rows and the bytes that they point to into a Paimon table, exactly once.
//!
//! ```text
//! router ─▶ writer ─▶ RowQueue ─▶ appender thread ─▶ .blob files ─┐
//!   ▲         └─ pending rows ───────────────────▶ Parquet files ─┴─▶ committer
//!   └──────────────────────── route table ◀───────────────────────────────┘
//! ```

mod builder;
mod committer;
mod definition;
mod destination;
mod earlier_rows;
mod error;
mod overlay;
mod overlay_refresh;
mod plan;
mod routing;
mod schema;
mod settings;
mod takedowns;
mod write;

pub use blobflow_fetch::Detail;
pub use builder::BlobSink;
pub(crate) use definition::{judge_by_table, record_of};
pub use error::SinkError;
pub use overlay::{Overlay, OverlayError};
pub use routing::retention::{Retention, TimeUnit};
pub use settings::Staging;
pub(crate) use takedowns::{TakedownWatch, follow_takedowns};
pub(crate) use write::copy::Piece;
pub(crate) use write::patch::{Patch, Patcher};
pub use write::sealed::SealedFiles;
pub(crate) use write::segment::Written;
pub use write::writer::BlobWriter;
