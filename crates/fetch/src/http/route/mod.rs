//! Decides the way to a host: through which proxy, and with which secrets.

mod proxy;
mod proxy_health;
mod routes;
mod trust;

pub(crate) use proxy::{Proxy, TunnelError, WANTS_CREDENTIALS};
pub(crate) use proxy_health::proxy_fault;
pub(crate) use routes::{Route, Routes};
pub(crate) use trust::{Secret, Trust};
