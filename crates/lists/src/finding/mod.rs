//! Finds lists: turns paths, folders, globs and buckets into files that can be opened.
//!
//! It does not know what a list holds.

mod folders;
pub(crate) mod list_file;
mod listing;
mod object_listing;
mod objects;
mod writers;

pub(crate) use self::folders::FolderColumns;
pub(crate) use self::list_file::{Fingerprint, ListFile, open_pipe, pipe_name};
pub(crate) use self::listing::{Inputs, Listing};
pub(crate) use self::writers::Writers;
