//! What is cached for one host: its proxy and headers, its addresses and its `robots.txt`.

use std::sync::{Arc, Mutex, OnceLock};

use blobflow_runtime::lock;
use tokio::time::Instant;

use super::robots_txt::Rules;
use crate::base::LinkError;
use crate::hosts::HostCache;
use crate::http::dns::Addresses;
use crate::http::route::{Route, Secret};

#[derive(Default)]
pub(crate) struct Site {
    pub(crate) route: OnceLock<Box<Route>>,
    pub(crate) addresses: Arc<Addresses>,
    pub(crate) robots: RobotsCache,
}

impl Site {
    pub(crate) fn secrets(&self) -> &[Secret] {
        self.route.get().map_or(&[], |route| &route.secrets)
    }
}

impl HostCache for Site {
    /// Whether a client in the connection pool still uses these addresses. If so, the site must be
    /// kept, or they would never be refreshed.
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.addresses) > 1
    }
}

/// What is known about one host's `robots.txt`.
#[derive(Default)]
pub(crate) struct RobotsCache {
    /// The rules, or the error from reading them, and when that result expires.
    pub latest: Mutex<Option<(Verdict, Instant)>>,
    pub reading: tokio::sync::Mutex<()>,
}

pub(crate) type Verdict = Result<Arc<Rules>, LinkError>;

impl RobotsCache {
    pub fn current(&self) -> Option<Verdict> {
        lock(&self.latest).clone().filter(|(_, until)| *until > Instant::now()).map(|it| it.0)
    }
}
