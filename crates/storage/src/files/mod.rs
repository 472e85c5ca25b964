//! Writes files that appear whole or not at all, in a local folder or a bucket.

pub mod draft;
mod early_sync;
pub mod folder;
pub mod output;
pub mod ranges;
mod upload;
pub mod writeback;
