//! Accounts for the memory that downloaded bodies take, against one limit for the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub(crate) struct Budget {
    limit: u64,
    used: AtomicU64,
    /// The parent budget, if this is a part of one. Every charge counts against both.
    whole: Option<Arc<Budget>>,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), whole: None })
    }

    pub fn share(self: &Arc<Self>, limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), whole: Some(self.clone()) })
    }

    fn with_whole(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.whole.as_deref())
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn is_spent(&self) -> bool {
        self.with_whole().any(|budget| budget.used() > budget.limit)
    }
}

/// Bytes counted against a budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Charge {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Never fails, since the memory is already allocated. If the budget is exceeded, the caller spills to disk.
    pub fn raise_to(&mut self, bytes: u64) {
        if bytes > self.bytes {
            self.add(bytes - self.bytes);
        }
    }

    pub fn add(&mut self, bytes: u64) {
        for budget in self.budget.with_whole() {
            budget.used.fetch_add(bytes, Relaxed);
        }
        self.bytes += bytes;
    }

    pub fn clear(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        for budget in self.budget.with_whole().filter(|_| bytes > 0) {
            budget.used.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}
