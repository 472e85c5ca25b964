//! When each slot of a table is due.

use std::collections::BTreeMap;

/// It has each slot at or before its deadline. A deadline that moves later costs nothing until its
/// old time comes, so whoever takes a slot must check the deadline again.
#[derive(Default)]
pub(super) struct Schedule {
    slots: BTreeMap<i64, Vec<u32>>,
    pub len: usize,
}

impl Schedule {
    pub(super) fn add(&mut self, time: i64, slot: usize) {
        self.len += 1;
        match self.slots.last_entry() {
            Some(last) if *last.key() == time => last.into_mut().push(slot as u32),
            _ => self.slots.entry(time).or_default().push(slot as u32),
        }
    }

    pub(super) fn first(&self) -> Option<i64> {
        self.slots.keys().next().copied()
    }

    /// Takes up to `limit` slots of the first time, if that has come.
    pub(super) fn take(&mut self, now: i64, limit: usize) -> Option<(i64, Vec<u32>)> {
        let mut first = self.slots.first_entry().filter(|it| *it.key() <= now && limit > 0)?;
        let time = *first.key();
        let mut slots = match first.get().len().checked_sub(limit) {
            Some(kept @ 1..) => first.get_mut().split_off(kept),
            _ => first.remove(),
        };
        self.len -= slots.len();
        slots.sort_unstable();
        slots.dedup();
        Some((time, slots))
    }
}
