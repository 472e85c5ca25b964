//! How BLOB columns are filled, which every job that fetches or transforms asks here.
//!
//! A job's [`FetchSettings`] and its dataset's [`Record`] give the [`FetchedColumns`]. Each
//! [`FetchedColumn`] turns rows into elements for a [`RowQueue`](crate::RowQueue), and the [`Facts`]
//! of what came back into the columns beside it.

pub mod attachment;
mod column;
mod columns;
mod facts;
mod reader;
mod record;
mod rules;
mod stored;

pub use column::FetchedColumn;
pub use columns::{FetchSettings, FetchedColumns, RuleError};
pub use facts::{Detail, Facts};
pub use reader::ColumnReader;
pub use record::Record;
pub use stored::Transformer;
