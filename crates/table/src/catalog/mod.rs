//! Finds a table in a warehouse or a REST catalog, creates it, and changes its schema. It also keeps
//! the notes that jobs leave in the table's `blobflow/` folder.

mod hosts;
mod listing;
mod own_files;
pub mod rest;
mod schemas;
mod shards;
pub mod state_place;
pub mod table;
