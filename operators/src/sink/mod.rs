//! Writes rows and the bytes that they point to into a Paimon table, exactly once.
//!
//! ```text
//! dispatcher ─▶ writer: lane ─▶ fetch ─▶ appender thread ─▶ .blob files ─┐
//!     ▲                 └─ ledger of rows ─────────────▶ Parquet files ──┴─▶ committer
//!     └──────────────────────── route table ◀────────────────────────────────────┘
//! ```

mod builder;
mod committer;
mod error;
mod overlay;
mod plan;
mod routing;
mod schema;
mod write;

pub use builder::{BlobSink, Detail, Staging};
pub use error::SinkError;
pub use overlay::{Overlay, OverlayError};
pub use routing::retention::{Retention, TimeUnit};
pub(crate) use schema::{HASH_OPTION, SOURCE_OPTION};
pub(crate) use write::patch::{Patch, Patcher, Piece};
pub use write::sealed::SealedFiles;
pub use write::writer::BlobWriter;
