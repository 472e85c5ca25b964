//! Where a job's records come from.
//!
//! [`Files`] streams lists, [`TableSource`] a Paimon table, and [`Iter`] anything iterable. Each
//! resumes from a checkpoint.

mod iter;
pub(crate) mod pass;
mod table;

pub use blobflow_lists::{
    ExistingValues, Files, FilesPosition, FilterError, Format, ListError, RowFilter, ValueBatches,
};
pub use iter::{Iter, IterPosition};
pub use table::{TablePosition, TableSource};
