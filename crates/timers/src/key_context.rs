//! One key's state and timers, as a user's function sees them.

use std::collections::{BTreeMap, VecDeque};
use std::time::{SystemTime, UNIX_EPOCH};

/// The timers of all of a task's keys, by time and then by [`Slot::id`].
pub(crate) type Schedule<K> = BTreeMap<(SystemTime, u64), K>;

/// What a task keeps for one key.
pub(crate) struct Slot<S> {
    /// Stands for the key in the [`Schedule`], because keys need not have an order.
    pub id: u64,
    pub state: Option<S>,
    /// In ascending order.
    pub timers: VecDeque<SystemTime>,
}

/// The key whose record or timer is being handled, with its state `S` and an output for `U`.
///
/// A key that has neither state nor timers takes no memory.
pub struct KeyContext<'a, K, S, U> {
    pub(crate) key: &'a K,
    pub(crate) slot: &'a mut Slot<S>,
    pub(crate) schedule: &'a mut Schedule<K>,
    pub(crate) out: &'a mut Vec<U>,
    pub(crate) now: SystemTime,
    pub(crate) input_ended: bool,
}

impl<K: Clone, S, U> KeyContext<'_, K, S, U> {
    /// The key.
    pub fn key(&self) -> &K {
        self.key
    }

    /// The key's state, which starts as `None`.
    pub fn state(&mut self) -> &mut Option<S> {
        &mut self.slot.state
    }

    /// The processing time. It is read once for each batch, and never goes back within a run.
    pub fn now(&self) -> SystemTime {
        self.now
    }

    /// Sends a record downstream.
    pub fn emit(&mut self, record: U) {
        self.out.push(record);
    }

    /// Sets a timer for this key. Two timers for the same time are one.
    ///
    /// It does nothing once input has ended, so that a timer that repeats lets the job finish.
    pub fn set_timer(&mut self, at: SystemTime) {
        // Serde cannot save an earlier time.
        let at = at.max(UNIX_EPOCH);
        if let Err(place) = self.slot.timers.binary_search(&at)
            && !self.input_ended
        {
            self.slot.timers.insert(place, at);
            self.schedule.insert((at, self.slot.id), self.key.clone());
        }
    }

    /// Cancels this key's timer for `at`, if there is one.
    pub fn cancel_timer(&mut self, at: SystemTime) {
        let at = at.max(UNIX_EPOCH);
        if let Ok(place) = self.slot.timers.binary_search(&at) {
            self.slot.timers.remove(place);
            self.schedule.remove(&(at, self.slot.id));
        }
    }

    /// Cancels all of this key's timers.
    pub fn cancel_timers(&mut self) {
        for at in self.slot.timers.drain(..) {
            self.schedule.remove(&(at, self.slot.id));
        }
    }
}
