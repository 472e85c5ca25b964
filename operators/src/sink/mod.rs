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

pub use builder::BlobSink;
pub use error::SinkError;
pub use overlay::{Overlay, OverlayError};
pub use routing::retention::{Retention, TimeUnit};
pub use settings::Staging;

// What the jobs that change or inspect a table's rows share with the sink.
#[doc(hidden)]
pub use self::{
    definition::{judge_by_table, record_of},
    takedowns::{TakedownWatch, follow_takedowns},
    write::copy::Piece,
    write::patch::{Patch, Patcher},
    write::segment::Written,
    write::writer::saved_rows,
};
