//! State for each key, whose checkpoints cost as much as has changed.
//!
//! A table in memory marks the keys that change, and a checkpoint appends those to a changelog. With
//! a backend, the table is a cache that moves to disk whenever it is full.

mod changelog;
pub(crate) mod disk;
pub(crate) mod host;
pub(crate) mod log;
mod restore;
mod save;
mod schedule;
mod table;

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use self::changelog::Changelog;
use self::disk::Disk;
use self::save::Sweep;
use self::schedule::Schedule;
use self::table::{KNOWN, LOGGED, STORED, Table};
use crate::{Error, Host, State};

/// Says when a value of keyed state is due. With `()`, none ever is.
pub trait Deadline<V>: 'static {
    /// The time, in any unit.
    fn of(value: &V) -> Option<i64>;
}

impl<V> Deadline<V> for () {
    fn of(_: &V) -> Option<i64> {
        None
    }
}

/// A key that has been looked up, ready for its update.
pub struct LoadedKey<K> {
    key: K,
    /// Its slot at that time.
    slot: u32,
}

/// The map behind the runtime's `KeyedState`, whose methods say when to call these.
pub struct KeyedMap<K, V, D = ()> {
    table: Table<K, V>,
    schedule: Schedule,
    changelog: Changelog<K, V>,
    sweep: Option<Sweep>,
    /// The `GENERATION` flag of the keys that are logged now.
    generation: u8,
    disk: Option<Disk>,
    /// How many keys are only on disk.
    evicted: usize,
    /// Where [`KeyedMap::take`] goes on, in the table and on disk.
    taken: (usize, Vec<u8>),
    host: Arc<dyn Host>,
    deadline: PhantomData<fn(D)>,
}

impl<K: State + Hash + Eq, V: State, D: Deadline<V>> KeyedMap<K, V, D> {
    /// An empty map.
    pub fn new(host: Arc<dyn Host>) -> Self {
        let (table, schedule, changelog, sweep, generation) = Default::default();
        let (disk, evicted, taken, deadline) = Default::default();
        Self { table, schedule, changelog, sweep, generation, disk, evicted, taken, host, deadline }
    }

    /// How many keys have a value.
    pub fn len(&self) -> usize {
        self.table.len() + self.evicted
    }

    /// Whether no key has a value.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Looks keys up, and notes those that [`KeyedMap::load`] must look for on disk.
    ///
    /// Lookups with no store between them wait for memory side by side, which is much faster.
    #[inline]
    pub fn look_up(&mut self, keys: impl Iterator<Item = K>) -> Vec<LoadedKey<K>> {
        let slot_of = |key: &K| self.table.find(key).map_or(u32::MAX, |slot| slot as u32);
        let keys: Vec<_> = keys.map(|key| LoadedKey { slot: slot_of(&key), key }).collect();
        if let Some(disk) = &mut self.disk {
            keys.iter().filter(|it| it.slot == u32::MAX).for_each(|it| disk.want(&it.key));
        }
        keys
    }

    /// Brings the keys that were looked up into memory.
    pub async fn load(&mut self) -> Result<(), Error> {
        let Some(disk) = &mut self.disk else { return Ok(()) };
        disk.get_wanted().await.map(|found| self.cache(found))
    }

    /// Large values must not all come into memory at once.
    fn within_cache(&self, keys: usize) -> usize {
        self.host.backend().map_or(keys, |backend| keys.min(backend.cached_keys().max(1)))
    }

    fn cache(&mut self, entries: Vec<(K, V)>) {
        for (key, value) in entries {
            if let Some((disk, time)) = self.disk.as_mut().zip(D::of(&value)) {
                disk.remove_deadline(&key, time);
            }
            let slot = self.add(key, value);
            self.table.flags[slot] = LOGGED | STORED | KNOWN | self.generation;
            self.evicted = self.evicted.saturating_sub(1);
        }
    }

    /// Lets `change` set a key's value. `None` frees the key.
    #[inline]
    pub fn update<R>(
        &mut self,
        key: LoadedKey<K>,
        change: impl FnOnce(&K, &mut Option<V>) -> R,
    ) -> R {
        let (slot, key) = (key.slot as usize, key.key);
        let (slot, found) = match self
            .table
            .entries
            .get_mut(slot)
            .and_then(|it| it.take_if(|(it, _)| *it == key))
        {
            Some(entry) => (Some(slot), Some(entry)),
            None => self.take_entry(&key).unzip(),
        };
        let (key, mut value) = found.map_or((key, None), |(key, value)| (key, Some(value)));
        let scheduled = value.as_ref().and_then(D::of);
        let result = change(&key, &mut value);
        match (slot, value) {
            (Some(slot), value) => self.put_back(slot, key, value, scheduled),
            (None, Some(value)) => _ = self.add(key, value),
            (None, None) => {}
        }
        result
    }

    /// For a key that was new at its lookup, or has been removed since.
    #[inline(never)]
    fn take_entry(&mut self, key: &K) -> Option<(usize, (K, V))> {
        let slot = self.table.find(key)?;
        Some((slot, self.table.entries[slot].take()?))
    }

    fn add(&mut self, key: K, value: V) -> usize {
        let (due, slot) = (D::of(&value), self.table.add(key, value));
        due.into_iter().for_each(|due| self.schedule.add(due, slot));
        slot
    }

    fn deadline_of(&self, slot: usize) -> Option<i64> {
        D::of(&self.table.get(slot)?.1)
    }

    /// Ends the change of an entry that was taken out. The schedule has its slot by `scheduled`.
    #[inline]
    fn put_back(&mut self, slot: usize, key: K, value: Option<V>, scheduled: Option<i64>) {
        let Some(value) = value else { return self.remove(slot, &key) };
        let due = D::of(&value).filter(|due| scheduled.is_none_or(|it| *due < it));
        self.table.entries[slot] = Some((key, value));
        self.table.flags[slot] &= !(LOGGED | STORED);
        due.into_iter().for_each(|due| self.schedule.add(due, slot));
    }

    #[inline(never)]
    fn remove(&mut self, slot: usize, key: &K) {
        if self.table.flags[slot] & KNOWN != 0 {
            self.changelog.push(key, None, true);
            self.disk.iter_mut().for_each(|disk| disk.set(key, None::<&V>));
        }
        self.table.release(slot, key);
    }

    /// No value is due before this time.
    pub fn next_deadline(&self) -> Option<i64> {
        self.schedule.first().into_iter().chain(self.first_on_disk()).min()
    }

    fn first_on_disk(&self) -> Option<i64> {
        self.disk.as_ref()?.first_deadline()
    }

    /// Lets `change` update up to `limit` values that are due by `now`, in order of deadline.
    pub async fn update_due(
        &mut self,
        now: i64,
        mut limit: usize,
        mut change: impl FnMut(&K, &mut Option<V>) + Send,
    ) -> Result<(), Error> {
        let (in_memory, loaded) = (self.schedule.first(), self.within_cache(limit));
        let comes_first = |time| time <= now && in_memory.is_none_or(|it| time < it);
        if let Some(disk) = &mut self.disk
            && disk.first_deadline().is_some_and(comes_first)
        {
            let keys: Vec<K> = disk.take_due(now, loaded).await?;
            self.look_up(keys.into_iter());
            self.load().await?;
        }
        let now = self.first_on_disk().map_or(now, |time| time.min(now));
        while let Some((time, slots)) = self.schedule.take(now, limit) {
            limit -= slots.len();
            for slot in slots.into_iter().map(|slot| slot as usize) {
                if let Some(due) = self.deadline_of(slot).filter(|due| *due > time) {
                    self.schedule.add(due, slot);
                } else if let Some((key, value)) =
                    self.table.entries[slot].take_if(|it| D::of(&it.1).is_some())
                {
                    let mut value = Some(value);
                    change(&key, &mut value);
                    self.put_back(slot, key, value, None);
                }
            }
        }
        self.trim().await
    }

    /// Removes and returns up to `limit` keys, and at least one if there is any.
    pub async fn take(&mut self, limit: usize) -> Result<Vec<(K, V)>, Error> {
        let loaded = self.within_cache(limit);
        while let Some(disk) = self.disk.as_mut().filter(|_| self.evicted > 0)
            && self.table.len() == 0
        {
            let found = disk.scan(&mut self.taken.1, loaded).await?;
            self.cache(found);
        }
        let mut entries = Vec::new();
        while entries.len() < limit && self.table.len() > 0 {
            self.taken.0 = (self.taken.0 + 1) % self.table.flags.len();
            if let Some(entry) = self.table.entries[self.taken.0].take() {
                self.remove(self.taken.0, &entry.0);
                entries.push(entry);
            }
        }
        self.trim().await.map(|()| entries)
    }
}
