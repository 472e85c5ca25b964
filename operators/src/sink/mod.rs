//! Writes rows and the bytes that they point to into a Paimon table, exactly once.
//!
//! ```text
//! router ─▶ writer ─▶ RowQueue ─▶ appender thread ─▶ .blob files ─┐
//!   ▲         └─ pending rows ───────────────────▶ Parquet files ─┴─▶ committer
//!   └──────────────────────── route table ◀───────────────────────────────┘
//! ```

mod builder;
mod committer;
mod destination;
mod error;
mod new_columns;
mod overlay;
mod overlay_refresh;
mod plan;
mod replacements;
mod routing;
mod schema;
mod settings;
mod write;

pub use builder::BlobSink;
pub use error::SinkError;
pub use overlay::{Overlay, OverlayError};
pub(crate) use plan::check_recipe;
pub use routing::retention::{Retention, TimeUnit};
pub use settings::{Detail, Staging};
pub(crate) use write::patch::{Patch, Patcher, Piece};
pub use write::sealed::SealedFiles;
pub(crate) use write::segment::Written;
pub use write::writer::BlobWriter;
