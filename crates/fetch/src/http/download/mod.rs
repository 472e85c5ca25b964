//! Reads a response's body, and resumes or repeats it until it is whole.

mod media;
mod reader;
mod recovery;

pub(crate) use recovery::download;
