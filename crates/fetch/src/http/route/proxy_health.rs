//! Tells a proxy that fails one connection from a proxy that fails all of them.
//!
//! The first costs an element one try. The second is a local fault, and must never become NULL. So
//! a failure counts against a link only if the proxy has answered something else since.

use std::sync::Mutex;
use std::time::Duration;

use blobflow_runtime::lock;
use tokio::time::{Instant, sleep};
use url::Url;

use crate::base::{BoxError, LinkError, LocalFault, Reason};
use crate::http::setback::Setback;

/// How long a proxy may fail everything before the job ends. A multiple of the first backoff: 10 s
/// by default.
const PATIENCE: u32 = 40;

pub(crate) struct ProxyHealth {
    backoff: Duration,
    state: Mutex<ProxyHistory>,
    probing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct ProxyHistory {
    answers: u64,
    failed_probes: u64,
    /// The origin that the latest answer was about.
    answered_for: Option<Url>,
    failing_since: Option<Instant>,
}

impl ProxyHealth {
    pub fn new(backoff: Duration) -> Self {
        Self { backoff, state: Mutex::default(), probing: Default::default() }
    }

    /// Records that the proxy answered on a new connection, even if only with an error about the host.
    pub fn note_answer(&self, origin: &Url) {
        let state = &mut *lock(&self.state);
        state.answers += 1;
        (state.answered_for, state.failing_since) = (Some(origin.clone()), None);
    }

    /// The proxy took no connection. If it never has answered, its address is probably wrong.
    pub fn unreachable(&self, cause: String) -> Setback {
        let has_answered = lock(&self.state).answers > 0;
        if has_answered {
            self.wait_or_fail(cause)
        } else {
            Setback::Final(proxy_fault(cause).into())
        }
    }

    /// The proxy closed a connection without an answer. If no other fetch gets an answer soon,
    /// `probe` asks it again about an origin that it has answered for.
    pub async fn hung_up<F: Future<Output = bool>>(&self, probe: impl FnOnce(Url) -> F) -> Setback {
        let counts = || {
            let state = lock(&self.state);
            (state.answers, state.failed_probes)
        };
        let before = counts();
        sleep(self.backoff).await;
        let _alone = self.probing.lock().await;
        let origin = lock(&self.state).answered_for.clone();
        if let Some(origin) = origin.filter(|_| counts() == before) {
            match probe(origin.clone()).await {
                true => self.note_answer(&origin),
                false => lock(&self.state).failed_probes += 1,
            }
        }
        if counts().0 == before.0 {
            return self.wait_or_fail("it closes every connection without an answer".into());
        }
        let detail = "the proxy closed the connection without an answer";
        Setback::Transient(LinkError::new(Reason::Connect, detail))
    }

    fn wait_or_fail(&self, cause: String) -> Setback {
        let since = *lock(&self.state).failing_since.get_or_insert_with(Instant::now);
        match since.elapsed() < PATIENCE * self.backoff {
            true => Setback::Shortage(cause.into()),
            false => Setback::Final(proxy_fault(cause).into()),
        }
    }
}

pub(crate) fn proxy_fault(cause: impl Into<BoxError>) -> LocalFault {
    let remedy = "Check the proxy, and HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY";
    LocalFault::new("use the proxy", cause, remedy)
}
