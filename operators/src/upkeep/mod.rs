//! Keeps a table small and quick to read, however long jobs write to it.

mod expire;
mod routine;

pub use expire::Expire;
pub use routine::tidy;
pub(crate) use routine::tidy_in_background;
