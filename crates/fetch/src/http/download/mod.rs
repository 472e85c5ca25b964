//! Reads a response's body, and resumes or repeats it until it is whole.

mod list;
mod media;
mod reader;
mod recovery;

pub use list::ServedList;
pub(crate) use list::read_list;
pub(crate) use recovery::download;
