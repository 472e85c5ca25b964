//! What every other folder builds on: errors, names, options, and the layout of single files.

pub mod batch_size;
pub mod blob_cells;
pub mod deletions;
pub mod error;
pub mod extents;
pub mod fault;
pub mod io;
pub mod names;
pub mod options;
pub mod parts;
pub mod read_error;
pub mod seal;
pub mod sidecar;
pub mod stats;
