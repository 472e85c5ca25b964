//! Reads and writes snapshots and manifests, and follows them to the files that they need.

pub mod data_folders;
pub mod holders;
pub mod live_files;
pub mod manifests;
pub mod needed;
pub mod snapshots;
