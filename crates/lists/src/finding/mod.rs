//! Finds lists: turns paths, folders, globs, buckets and URLs into files that can be opened.
//!
//! It does not know what a list holds. A folder whose files are to be stored is walked into an
//! inventory, of which manifests are then made.

mod folders;
mod inventory;
pub(crate) mod list_file;
mod listing;
pub(crate) mod manifest;
mod object_listing;
mod objects;
pub(crate) mod siblings;
mod tree;
mod web;
mod writers;

pub(crate) use self::folders::FolderColumns;
pub(crate) use self::inventory::{Inventories, Inventory};
pub(crate) use self::list_file::{Fingerprint, ListFile, open_pipe, pipe_name, uri_of};
pub(crate) use self::listing::{Inputs, Listing};
pub(crate) use self::tree::Root;
pub(crate) use self::web::is_web;
pub(crate) use self::writers::Writers;
