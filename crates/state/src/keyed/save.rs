//! Moves changed keys to the changelog and to disk.

use std::hash::Hash;

use super::changelog::{Amount, Changelog, TAIL_SIZE};
use super::disk::Disk;
use super::log::Log;
use super::schedule::Schedule;
use super::table::{GENERATION, KNOWN, LOGGED, STORED};
use super::{Deadline, KeyedMap};
use crate::{Error, State};

const SCANNED_AT_ONCE: usize = 4096;

/// Logs every key again, so that the older part of the log can go. Each checkpoint sweeps about as
/// much as has changed, so none pauses for long.
#[derive(Default)]
pub(super) struct Sweep {
    slot: usize,
    row: Vec<u8>,
    /// Whether the next checkpoint must finish it, because there is no older part.
    pub is_urgent: bool,
}

impl<K: State + Hash + Eq, V: State, D: Deadline<V>> KeyedMap<K, V, D> {
    /// Keeps memory in bounds, which must follow each batch of updates.
    pub async fn trim(&mut self) -> Result<(), Error> {
        if self.host.backend().is_some_and(|it| self.table.len() > it.cached_keys()) {
            self.evict().await?;
        }
        if self.schedule.len > 2 * self.table.flags.len() + SCANNED_AT_ONCE {
            // Most of its entries are of deadlines that are gone.
            self.schedule = Schedule::default();
            for slot in 0..self.table.flags.len() {
                self.deadline_of(slot).into_iter().for_each(|due| self.schedule.add(due, slot));
            }
        }
        self.seal_if_full().await
    }

    async fn seal_if_full(&mut self) -> Result<(), Error> {
        if self.changelog.is_full() { self.changelog.seal(&self.host).await } else { Ok(()) }
    }

    async fn evict(&mut self) -> Result<(), Error> {
        self.log_changes().await?;
        let disk = match (&mut self.disk, self.host.backend()) {
            (Some(disk), _) => disk,
            (none, Some(backend)) => none.insert(Disk::create(backend, self.host.clone()).await?),
            (None, None) => return Ok(()),
        };
        for (slot, flags) in self.table.flags.iter().enumerate() {
            let Some((key, value)) = self.table.get(slot) else { continue };
            if flags & STORED == 0 {
                disk.set(key, Some(value));
            }
            D::of(value).into_iter().for_each(|time| disk.set_deadline(key, time));
        }
        self.evicted += self.table.len();
        self.table.clear();
        self.schedule = Schedule::default();
        Ok(())
    }

    fn log(&mut self, slot: usize) {
        let Some((key, value)) = self.table.get(slot) else { return };
        let (flags, current) = (self.table.flags[slot], KNOWN | self.generation);
        self.changelog.push(key, Some(value), flags & (KNOWN | GENERATION) == current);
        self.table.flags[slot] = flags & STORED | LOGGED | current;
    }

    pub(super) async fn log_changes(&mut self) -> Result<(), Error> {
        let mut slot = 0;
        while let Some(skipped) = self.table.flags[slot..].iter().position(|it| it & LOGGED == 0) {
            self.log(slot + skipped);
            slot += skipped + 1;
            if self.changelog.is_full() {
                self.changelog.seal(&self.host).await?;
            }
        }
        Ok(())
    }

    pub(super) fn begin_sweep(&mut self, is_urgent: bool) {
        self.changelog.begin_sweep();
        self.generation ^= GENERATION;
        self.sweep = Some(Sweep { is_urgent, ..Sweep::default() });
    }

    async fn go_on_sweeping(&mut self) -> Result<(), Error> {
        let Some(mut sweep) = self.sweep.take() else { return Ok(()) };
        if self.disk.is_some() {
            self.evict().await?;
        }
        let limit = self.within_cache(SCANNED_AT_ONCE);
        let Amount { changes, bytes } = self.changelog.recent;
        let has_done_enough = |done: Amount| {
            done.changes >= 2 * changes && done.bytes >= bytes + bytes.max(TAIL_SIZE)
        };
        while sweep.is_urgent || !has_done_enough(self.changelog.recent) {
            let has_ended = if let Some(disk) = &mut self.disk {
                let found: Vec<(K, V)> = disk.scan(&mut sweep.row, limit).await?;
                found.iter().for_each(|(key, value)| self.changelog.push(key, Some(value), false));
                found.len() < limit
            } else if let Some(flags) = self.table.flags.get(sweep.slot) {
                if flags & GENERATION != self.generation {
                    self.log(sweep.slot);
                }
                sweep.slot += 1;
                false
            } else {
                true
            };
            if has_ended {
                self.changelog.end_sweep();
                return Ok(());
            }
            self.seal_if_full().await?;
        }
        self.sweep = Some(sweep);
        Ok(())
    }

    /// Writes out what has changed.
    pub async fn flush(&mut self) -> Result<(), Error> {
        if self.is_empty() {
            (self.changelog, self.sweep) = (Changelog::default(), None);
            return Ok(());
        }
        let changed = self.table.flags.iter().filter(|it| *it & LOGGED == 0).count();
        if self.sweep.is_none() && self.changelog.is_wasteful(changed, self.len()) {
            self.begin_sweep(false);
        }
        self.log_changes().await?;
        self.go_on_sweeping().await?;
        self.changelog.seal(&self.host).await
    }

    /// What a checkpoint must hold, after [`KeyedMap::flush`].
    pub fn snapshot(&mut self) -> Option<Log> {
        let log = Log { is_being_swept: self.sweep.is_some(), ..self.changelog.snapshot() };
        (!self.is_empty()).then_some(log)
    }
}
