//! Finds a host's addresses, without overloading the name server.

mod lookup_limit;
mod names;
mod resolver;

pub(crate) use names::{Addresses, Names};
