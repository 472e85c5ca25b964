//! Limits the open connections over all hosts, by closing those of the least recently used hosts.

use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use lru::LruCache;

use super::client::Client;
use crate::http::setback::Setback;
use crate::http::wire::Crowd;

pub(crate) struct Pool {
    limit: usize,
    state: Mutex<OpenConnections>,
    pub crowd: Crowd,
}

struct OpenConnections {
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
pub(crate) struct Lease {
    _busy: Arc<()>,
}

impl Entry {
    fn busy(&self) -> usize {
        Arc::strong_count(&self.leases) - 1
    }
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        let state = Mutex::new(OpenConnections { hosts: LruCache::unbounded(), connections: 0 });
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

impl OpenConnections {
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
