//! The memory that running transforms share.

use std::sync::{Condvar, Mutex, PoisonError};

use blobflow_runtime::lock;
use bytesize::ByteSize;

use crate::base::{LinkError, OVER_BUDGET, Reason};

/// What one element that runs alone may take beyond the transforms' share.
const LEEWAY: u64 = 64 << 20;

/// Transforms get half of a memory budget.
pub struct WorkingMemory {
    /// A call keeps its body while it waits for `work`. In one room, calls would wait for each other.
    pub(crate) bodies: Room,
    pub(crate) work: Room,
}

impl WorkingMemory {
    /// The transforms' share of a budget of `memory` bytes.
    pub fn within(memory: u64) -> Self {
        Self { bodies: Room::new(memory / 4), work: Room::new(memory / 2) }
    }

    pub(crate) fn share(&self) -> u64 {
        self.work.limit
    }

    /// Refuses an element that would not fit even alone.
    pub(crate) fn check(&self, bytes: u64) -> Result<(), LinkError> {
        if bytes <= self.share() + LEEWAY {
            return Ok(());
        }
        let (budget, bytes) = (2 * (bytes - LEEWAY).div_ceil(1 << 20), ByteSize(bytes));
        Err(LinkError::new(
            Reason::TooLarge,
            format!("it needs {bytes}, {OVER_BUDGET} {budget}MiB"),
        ))
    }
}

pub(crate) struct Room {
    limit: u64,
    reserved: Mutex<u64>,
    freed: Condvar,
    /// Held by the thread that waits, so that smaller reservations cannot starve a large one.
    first_in_line: Mutex<()>,
}

impl Room {
    fn new(limit: u64) -> Self {
        let (reserved, freed, first_in_line) = Default::default();
        Self { limit: limit.max(1), reserved, freed, first_in_line }
    }

    /// Blocks until `bytes` fit. More than the limit take the whole room.
    pub fn reserve(&self, bytes: u64) -> Reservation<'_> {
        let (bytes, _first) = (bytes.min(self.limit), lock(&self.first_in_line));
        let room = self.freed.wait_while(lock(&self.reserved), |it| *it + bytes > self.limit);
        *room.unwrap_or_else(PoisonError::into_inner) += bytes;
        Reservation(self, bytes)
    }
}

/// Dropping it frees its bytes.
pub(crate) struct Reservation<'a>(&'a Room, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *lock(&self.0.reserved) -= self.1;
        self.0.freed.notify_all();
    }
}
