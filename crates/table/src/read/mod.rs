//! Reads a snapshot's rows, with BLOBs as descriptors, and turns descriptors into bytes.

pub mod check;
pub mod cursor;
pub mod key_merge;
mod old_changes;
pub mod pack_folder;
pub mod resolver;
pub mod scan;
pub mod stored;
pub mod walk;
