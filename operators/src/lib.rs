//! blobflow's sources, routers and sinks. They use only the runtime's public API, as a user's would.
//!
//! With no feature there are [`Iter`](source::Iter) and the plain [routers](router::Router).
//! `arrow` adds what works on batches of rows, `folder` the sink for JSON Lines and Parquet, and
//! `table` what reads or writes Paimon. Each module uses only those before it: `router`, `rows`,
//! `folder`, `source`, `lookup`, `sink`.
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.

#[cfg(feature = "folder")]
mod folder;
#[cfg(feature = "table")]
pub mod lookup;
pub mod router;
#[cfg(feature = "arrow")]
pub mod rows;
#[cfg(feature = "table")]
#[doc(hidden)]
pub mod setting;
#[cfg(feature = "table")]
pub mod sink;
pub mod source;

#[cfg(feature = "folder")]
pub use folder::FolderSink;
