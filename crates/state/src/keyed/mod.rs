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

    /// Whether keys may be on disk, and so must be wanted and loaded before their update.
    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// Notes a key for the next [`KeyedMap::load`].
    pub fn want(&mut self, key: &K) {
        if let Some(disk) = self.disk.as_mut().filter(|_| self.table.find(key).is_none()) {
            disk.want(key);
        }
    }

    /// Brings the wanted keys into memory.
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
            let slot = self.table.slot(key);
            self.change(slot, None, |_, place| *place = Some(value));
            self.table.flags[slot] = LOGGED | STORED | KNOWN | self.generation;
            self.evicted = self.evicted.saturating_sub(1);
        }
    }

    /// Lets `change` set a key's value. `None` frees the key.
    #[inline]
    pub fn update<R>(&mut self, key: K, change: impl FnOnce(&K, &mut Option<V>) -> R) -> R {
        let slot = self.table.slot(key);
        self.change(slot, self.deadline_of(slot), change)
    }

    #[inline]
    fn deadline_of(&self, slot: usize) -> Option<i64> {
        D::of(self.table.get(slot)?.1)
    }

    /// The schedule has the slot by the time `scheduled`.
    #[inline]
    fn change<R>(
        &mut self,
        slot: usize,
        scheduled: Option<i64>,
        change: impl FnOnce(&K, &mut Option<V>) -> R,
    ) -> R {
        let (key, value) = self.table.get_mut(slot);
        let result = change(key, value);
        match value.as_ref().map(D::of) {
            Some(Some(due)) if scheduled.is_none_or(|it| due < it) => self.schedule.add(due, slot),
            Some(_) => {}
            None => drop(self.remove(slot)),
        }
        result
    }

    #[inline(never)]
    fn remove(&mut self, slot: usize) -> (K, Option<V>) {
        let is_known = self.table.flags[slot] & KNOWN != 0;
        let (key, value) = self.table.remove(slot);
        if is_known {
            self.changelog.push(&key, None, true);
            self.disk.iter_mut().for_each(|disk| disk.set(&key, None::<&V>));
        }
        (key, value)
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
            keys.into_iter().for_each(|key| self.want(&key));
            self.load().await?;
        }
        let now = self.first_on_disk().map_or(now, |time| time.min(now));
        while let Some((time, slots)) = self.schedule.take(now, limit) {
            limit -= slots.len();
            for slot in slots.into_iter().map(|slot| slot as usize) {
                match self.deadline_of(slot) {
                    Some(due) if due <= time => self.change(slot, None, &mut change),
                    Some(due) => self.schedule.add(due, slot),
                    None => {}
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
            if self.table.get(self.taken.0).is_some() {
                let (key, value) = self.remove(self.taken.0);
                entries.extend(value.map(|value| (key, value)));
            }
        }
        self.trim().await.map(|()| entries)
    }
}
