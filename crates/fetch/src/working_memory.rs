//! The memory that running transforms share.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::budget::{Budget, Charge};
use blobflow_runtime::lock;

pub(super) struct WorkingMemory {
    limit: u64,
    /// Reservations count against this too, so downloaded bodies spill to disk to make room.
    budget: Arc<Budget>,
    reserved: Mutex<u64>,
    freed: Condvar,
    /// Held by the thread that waits, so that smaller reservations cannot starve a large one.
    first_in_line: Mutex<()>,
}

impl WorkingMemory {
    pub fn new(limit: u64, budget: Arc<Budget>) -> Self {
        Self {
            limit,
            budget,
            reserved: Mutex::new(0),
            freed: Condvar::new(),
            first_in_line: Mutex::new(()),
        }
    }

    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { memory: self, bytes: Cell::new(0), charge: Charge::new(&self.budget).into() }
    }
}

/// The memory that one call of a transform has reserved. Dropping it frees that.
pub(super) struct Reservation<'a> {
    memory: &'a WorkingMemory,
    bytes: Cell<u64>,
    charge: RefCell<Charge>,
}

impl Reservation<'_> {
    /// Blocks until `bytes` fit. It frees the earlier reservation first, or two calls could deadlock.
    pub fn resize(&self, bytes: u64) {
        self.release();
        let WorkingMemory { limit, reserved, freed, first_in_line, .. } = self.memory;
        let (bytes, _first) = (bytes.min(*limit), lock(first_in_line));
        let room = freed.wait_while(lock(reserved), |reserved| *reserved + bytes > *limit);
        *room.unwrap_or_else(PoisonError::into_inner) += bytes;
        self.bytes.set(bytes);
        self.charge.borrow_mut().add(bytes);
    }

    fn release(&self) {
        self.charge.borrow_mut().clear();
        *lock(&self.memory.reserved) -= self.bytes.take();
        self.memory.freed.notify_all();
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
