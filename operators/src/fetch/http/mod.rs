//! HTTP and HTTPS: from a URL to a whole body.
//!
//! `recovery` asks for bodies until one is whole, `request` retries and follows redirects until
//! it has a response, and `transport` makes one exchange.

mod connect;
mod decode;
mod dns;
mod http1;
mod pool;
mod recovery;
mod request;
mod resolver;
mod robots;
mod robots_txt;
mod route;
mod tls;
mod transport;

use std::sync::{Arc, Mutex, OnceLock};

use tokio::time::Instant;
use url::Url;

use super::builder::{SettingError, Settings};
use super::destination::Destination;
use super::error::{BoxError, Fault, LinkError};
use super::hosts::Slot;
use super::limits::Limits;
use super::pace::Bandwidth;
use super::session::Task;
use super::target::ByteRange;

/// What all HTTP fetches share.
pub(super) struct Web {
    routes: route::Routes,
    names: dns::Names,
    tls: tls::Tls,
    pool: pool::Pool,
    bandwidth: Option<Mutex<Bandwidth>>,
}

impl Web {
    pub fn new(settings: &Settings, limits: Limits) -> Result<Self, SettingError> {
        let bandwidth = settings.bandwidth.map(|rate| Bandwidth::new(rate, Instant::now()));
        Ok(Self {
            routes: route::Routes::new(settings)?,
            names: dns::Names::new(settings, limits.lookups),
            tls: tls::Tls::new(settings)?,
            pool: pool::Pool::new(limits.connections),
            bandwidth: bandwidth.map(Mutex::new),
        })
    }
}

/// What is learnt about one host at its first request.
#[derive(Default)]
pub(super) struct Site {
    route: OnceLock<Box<route::Route>>,
    addresses: Arc<dns::Addresses>,
    robots: robots::Cache,
}

impl Site {
    /// Whether a pooled client reads these addresses, and so needs them kept current.
    pub fn has_client(&self) -> bool {
        Arc::strong_count(&self.addresses) > 1
    }
}

/// How one exchange failed, by what is worth doing next.
enum Setback {
    /// This machine is out of descriptors or ports.
    Shortage(BoxError),
    /// No connection was made.
    Unreachable(LinkError),
    /// The connection closed before a response, as a reused one may at any time.
    Dropped(LinkError),
    /// The head did not parse, perhaps for want of room. The host's next connection has more.
    Cramped(LinkError),
    /// Another try may work.
    Transient(LinkError),
    Final(Fault),
}

pub(super) async fn download(
    task: &Task,
    slot: &mut Slot,
    url: &Url,
    range: Option<ByteRange>,
    destination: &mut Destination<'_, '_>,
) -> Result<(), Fault> {
    let mut requester = request::Requester::new(task, slot);
    recovery::fetch_whole(&mut requester, url, range.unwrap_or_default(), destination).await
}
