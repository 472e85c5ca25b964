//! What is learnt about one host at its first request.

use std::sync::{Arc, Mutex, OnceLock};

use tokio::time::Instant;

use super::robots_txt::Rules;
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
    /// Whether a pooled client reads these addresses, and so needs them kept current.
    pub fn has_client(&self) -> bool {
        Arc::strong_count(&self.addresses) > 1
    }
}

/// What is known about one host's `robots.txt`.
#[derive(Default)]
pub(super) struct RobotsCache {
    /// The rules or why there are none, and until when that holds.
    pub latest: Mutex<Option<(Verdict, Instant)>>,
    pub reading: tokio::sync::Mutex<()>,
}

pub(super) type Verdict = Result<Arc<Rules>, LinkError>;

impl RobotsCache {
    pub fn current(&self) -> Option<Verdict> {
        lock(&self.latest).clone().filter(|(_, until)| *until > Instant::now()).map(|it| it.0)
    }
}
