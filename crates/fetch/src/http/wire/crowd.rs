//! Sizes each connection's reads by how many are open.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Up to this many connections may read a body in large pieces. The memory budget does not count a
/// buffer that is still being filled.
const FEW: usize = 128;

/// The number of open connections. It is shared, because a long body that began among a few may
/// go on among many.
#[derive(Clone, Default)]
pub(crate) struct Crowd(Arc<AtomicUsize>);

impl Crowd {
    pub fn set(&self, connections: usize) {
        self.0.store(connections, Relaxed);
    }

    /// Whether each connection must keep its read buffer small, since they add up.
    pub fn is_large(&self) -> bool {
        self.0.load(Relaxed) > FEW
    }
}
