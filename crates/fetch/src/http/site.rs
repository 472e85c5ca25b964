//! What is cached for one host: its proxy and headers, its addresses and its `robots.txt`.

use std::sync::{Arc, Mutex, OnceLock};

use tokio::time::Instant;

use super::robots_txt::Rules;
use super::trust::Secret;
use super::{dns, route};
use crate::error::LinkError;
use blobflow_runtime::lock;

#[derive(Default)]
pub struct Site {
    pub(super) route: OnceLock<Box<route::Route>>,
    pub(super) addresses: Arc<dns::Addresses>,
    pub(super) robots: RobotsCache,
}

impl Site {
    pub(super) fn secrets(&self) -> &[Secret] {
        self.route.get().map_or(&[], |route| &route.secrets)
    }

    /// Whether a client in the connection pool still uses these addresses. If so, the site must be
    /// kept, or they would never be refreshed.
    pub fn has_client(&self) -> bool {
        Arc::strong_count(&self.addresses) > 1
    }
}

/// What is known about one host's `robots.txt`.
#[derive(Default)]
pub(super) struct RobotsCache {
    /// The rules, or the error from reading them, and when that result expires.
    pub latest: Mutex<Option<(Verdict, Instant)>>,
    pub reading: tokio::sync::Mutex<()>,
}

pub(super) type Verdict = Result<Arc<Rules>, LinkError>;

impl RobotsCache {
    pub fn current(&self) -> Option<Verdict> {
        lock(&self.latest).clone().filter(|(_, until)| *until > Instant::now()).map(|it| it.0)
    }
}
