//! Speaks HTTP/1 on one socket.

mod crowd;
mod framing;
mod http1;

pub(crate) use crowd::Crowd;
pub(crate) use framing::{Malformed, items};
pub(crate) use http1::{Head, Http1, LARGEST_HEAD, Socket};
