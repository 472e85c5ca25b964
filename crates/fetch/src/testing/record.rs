//! What the origin has seen.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::Notify;

/// What the origin has seen, and a way to wait for more.
#[derive(Default)]
pub(super) struct Traffic {
    state: Mutex<State>,
    wake_threads: Condvar,
    wake_tasks: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub by_path: HashMap<String, u64>,
    pub requests: u64,
    pub body_bytes: u64,
    pub connections: u64,
    pub sockets: Vec<Weak<TcpStream>>,
    pub stalled: bool,
    pub held: bool,
    pub releases: u64,
    pub stopped: bool,
}

impl Traffic {
    pub fn count_request(&self, path: &str) -> u64 {
        self.change(|state| {
            state.requests += 1;
            let count = state.by_path.entry(path.to_owned()).or_default();
            *count += 1;
            *count
        })
    }

    pub fn count_bytes(&self, bytes: u64) {
        self.state().body_bytes += bytes;
    }

    pub fn stall(&self) {
        let releases = self.change(|state| {
            state.stalled = true;
            state.held.then_some(state.releases)
        });
        if let Some(releases) = releases {
            self.wait(Duration::from_secs(3600), |state| state.releases > releases);
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        blobflow_runtime::lock(&self.state)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.wake_threads.notify_all();
        self.wake_tasks.notify_waiters();
        result
    }

    pub fn wait(&self, limit: Duration, holds: impl Fn(&State) -> bool) -> bool {
        let waited = self.wake_threads.wait_timeout_while(self.state(), limit, |s| !holds(s));
        holds(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let changed = self.wake_tasks.notified();
            if holds(&self.state()) {
                return;
            }
            changed.await;
        }
    }
}
