//! Limits the open connections over all hosts, by closing those of the least recently used hosts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use lru::LruCache;

use super::setback::Setback;
use super::transport::Client;
use blobflow_runtime::lock;

/// Up to this many connections may read a body in large pieces. The memory budget does not count a
/// buffer that is still being filled.
const FEW: usize = 128;

pub(super) struct Pool {
    limit: usize,
    state: Mutex<State>,
    pub crowd: Crowd,
}

/// The number of open connections. It is shared, because a long body that began among a few may
/// go on among many.
#[derive(Clone, Default)]
pub(super) struct Crowd(Arc<AtomicUsize>);

impl Crowd {
    pub fn set(&self, connections: usize) {
        self.0.store(connections, Relaxed);
    }

    /// Whether each connection must keep its read buffer small, since they add up.
    pub fn is_large(&self) -> bool {
        self.0.load(Relaxed) > FEW
    }
}

struct State {
    /// By host, and by whether the connections go to public addresses alone.
    hosts: LruCache<(Arc<str>, bool), Entry>,
    /// The sum of the entries' `connections`.
    connections: usize,
}

#[derive(Default)]
struct Entry {
    client: Option<Client>,
    /// An upper bound on the host's open connections: the most requests that ran at once.
    connections: usize,
    leases: Arc<()>,
}

/// Counts one connection as busy until it is dropped.
pub(super) struct Lease {
    _busy: Arc<()>,
}

impl Entry {
    fn busy(&self) -> usize {
        Arc::strong_count(&self.leases) - 1
    }
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        let state = Mutex::new(State { hosts: LruCache::unbounded(), connections: 0 });
        Self { limit, state, crowd: Crowd::default() }
    }

    pub fn lease(
        &self,
        host: &Arc<str>,
        public_only: bool,
        new_client: impl FnOnce() -> Result<Client, Setback>,
    ) -> Result<(Client, Lease), Setback> {
        let state = &mut *lock(&self.state);
        let entry = state.hosts.get_or_insert_mut((host.clone(), public_only), Entry::default);
        let client = match &entry.client {
            Some(client) => client.clone(),
            None => entry.client.insert(new_client()?).clone(),
        };
        let lease = Lease { _busy: entry.leases.clone() };
        if entry.busy() > entry.connections {
            entry.connections += 1;
            state.connections += 1;
            state.trim(self.limit);
            self.crowd.set(state.connections);
        }
        Ok((client, lease))
    }

    pub fn close_idle(&self) {
        lock(&self.state).trim(0);
    }
}

impl State {
    fn trim(&mut self, limit: usize) {
        for _ in 0..self.hosts.len() {
            if self.connections <= limit {
                return;
            }
            let Some((host, mut entry)) = self.hosts.pop_lru() else { return };
            let busy = entry.busy();
            if busy < entry.connections {
                self.connections -= entry.connections - busy;
                entry.connections = busy;
                entry.client = None;
            }
            if busy > 0 {
                self.hosts.put(host, entry);
            }
        }
    }
}
