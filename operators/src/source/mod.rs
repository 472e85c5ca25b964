//! Sources of anything iterable, and of a table's rows.

mod iter;
#[cfg(feature = "table")]
mod table;

pub use iter::Iter;
#[cfg(feature = "table")]
pub use table::TableSource;
