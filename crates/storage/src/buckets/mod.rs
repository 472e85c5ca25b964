//! Opens a bucket from a URL and options, and names the objects in it.

pub mod bucket;
pub mod condition;
pub mod config;
pub mod open_uploads;
pub mod parts;
pub mod service;
mod state;
pub mod storage;
