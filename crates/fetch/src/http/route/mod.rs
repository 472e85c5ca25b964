//! Decides the way to a host: through which proxy, and with which secrets.

mod proxy;
mod proxy_health;
mod routes;
mod socks;
mod trust;
mod tunnel_error;

pub(crate) use proxy::{Proxy, WANTS_CREDENTIALS};
pub(crate) use proxy_health::proxy_fault;
pub(crate) use routes::{Route, Routes};
pub(crate) use trust::{Secret, Trust};
pub(crate) use tunnel_error::TunnelError;
