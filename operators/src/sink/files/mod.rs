//! The files that the sink and a patch write, and what a commit needs to know of them.
//!
//! A *segment* is one Parquet file's rows with the BLOB files for the same rows in the same order.

pub(super) mod copy;
pub(super) mod managed_blobs;
pub(super) mod patch;
pub(super) mod sealed;
pub(super) mod segment;
