//! Joins a stream against a table, and turns BLOB descriptors into bytes.

#![allow(dead_code)]

mod cells;
mod error;
pub(crate) mod index;
mod resolver;
pub(crate) mod scan;
#[cfg(test)]
mod tests;

pub use error::{ReadError, ResolveError};
pub use resolver::Resolver;
