//! The storage under the `paimon` crate. It publishes a snapshot exclusively and durably, and refuses
//! damaged metadata.

pub mod exclusive;
pub mod home;
mod local_reader;
mod metadata_io;
mod routes;
