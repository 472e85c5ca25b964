//! HTTP and HTTPS: from a URL to a whole body.
//!
//! Each folder uses only those before it: `wire`, `dns`, `tls`, `route`, `transport`, `web`,
//! `request`, `download`.

mod dns;
mod download;
mod request;
mod route;
mod setback;
mod tls;
mod transport;
mod web;
mod wire;

pub use download::ServedList;
pub(crate) use download::{download, read_list};
pub(crate) use request::Requester;
pub(crate) use web::{Site, Web, is_public_list};
