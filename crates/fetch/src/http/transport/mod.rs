//! Opens and keeps connections, sends one request, and decodes its response.

mod causes;
mod client;
mod connect;
mod decode;
mod dial;
mod pool;

pub(crate) use client::{Client, Cut, Resource, Response, basic_credentials};
pub(crate) use decode::{Broken, DecodedBody, codings};
pub(crate) use pool::{Lease, Pool};
